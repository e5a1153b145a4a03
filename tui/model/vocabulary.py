"""The bytes that each token id stands for.

A tokenizer's own `decode` returns text, in which a token that splits a character is lost; the browser needs the bytes.
"""

import base64
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable

_FILE = "tokenizer.json"
# The largest vocabularies have about 260,000. A table is made for every id up to the highest.
_MOST_TOKENS = 2**24
# Byte-level BPE writes the bytes that do not print as the code points from 256 on.
_UNPRINTED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {256 + number: byte for number, byte in enumerate(_UNPRINTED)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    table: pa.LargeBinaryArray | None = None  # by token id
    hint: str | None = None  # why there is no table, and what to do about it

    def pieces(self, token_ids: Array) -> pa.LargeBinaryArray:
        """Each token's bytes; its id where those are unknown."""
        ids = np.asarray(token_ids, np.int64)
        if self.table is None:
            return _numbered(ids, "", " ")

        known = self.table.take(pa.array(ids, mask=(ids < 0) | (ids >= len(self.table))))
        return pc.coalesce(known, _numbered(ids, "⟨", "⟩")) if known.null_count else known

    def spell(self, token_ids: Array) -> tuple[pa.Buffer, Array]:
        """The tokens' bytes end to end, and where each token starts in them and the last one ends."""
        pieces = self.pieces(token_ids)
        offsets = offsets_of(pc.binary_length(pieces).to_numpy())
        return pieces.buffers()[2].slice(0, offsets[-1]), offsets

    def text(self, token_ids: Array) -> str:
        return str(self.spell(token_ids)[0], errors="replace")

    def label(self, token_id: int) -> str:
        """One token on its own, with its spaces visible and the bytes of a split character in hex."""
        if self.table is None:
            return str(token_id)
        return str(self.spell(np.array([token_id]))[0], errors="backslashreplace").replace(" ", "·")


def _numbered(ids: Array, before: str, after: str) -> pa.LargeBinaryArray:
    return pc.binary_join_element_wise(before, pa.array(ids).cast(pa.string()), after, "").cast(pa.large_binary())


def named_vocabulary(name: str) -> Vocabulary:
    """The tokenizer that the user named: a file, a model's directory, or a hub name, which may be downloaded."""
    if path := _tokenizer_here(name):
        return _read(path)
    if os.path.isdir(name):  # noqa: PTH112 - unlike Path's, it takes any text
        raise RolltapeError(f"{name} has {_NONE_READABLE}. {_CONVERT}.")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    for file in _READERS:
        try:
            return _read(Path(hf_hub_download(name, file)))
        except (OSError, ValueError, EntryNotFoundError) as error:
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                continue
            problem = str(error).strip().splitlines()[0]
            raise RolltapeError(
                f"cannot get the tokenizer {name}: {problem} Give a hub name, a model's directory or a {_FILE}."
            ) from error
    raise RolltapeError(f"{name} has {_NONE_READABLE}. {_CONVERT}.")


def vocabulary_of(engines: list[Engine]) -> Vocabulary:
    """The tokenizer that the engines name, if it is on this machine. A trace never starts a download."""
    names = [name for engine in engines for name in (engine.tokenizer, engine.model) if name]
    why = f"The tokenizer of {names[0]} is not on this machine" if names else "The trace names no model"
    remedy = "Pass --tokenizer with a hub name or a path"

    if path := next(filter(None, map(_tokenizer_here, names)), None):
        try:
            return _read(path)
        except RolltapeError:
            why = f"{path} cannot be read"
    elif other := next((name for name in names if _file_here(name, "tokenizer_config.json", *_UNREAD)), None):
        why, remedy = f"{other} has {_NONE_READABLE}", _CONVERT

    return Vocabulary(hint=printable(f"{why}, so tokens are shown as ids. {remedy}."))


def _tokenizer_here(name: str) -> Path | None:
    return Path(name) if os.path.isfile(name) else _file_here(name, *_READERS)  # noqa: PTH113


def _file_here(model: str, *files: str) -> Path | None:
    """The first of these in a model's directory, or in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    for file in files:
        with suppress(OSError, ValueError):  # neither a path nor a hub name
            if (local := Path(model) / file).is_file():
                return local
            if isinstance(cached := try_to_load_from_cache(model, file), str):
                return Path(cached)
    return None


def _read(path: Path) -> Vocabulary:
    try:
        pieces = _READERS.get(path.name, _from_tokenizer_json)(path)
        if not 0 <= max(pieces) < _MOST_TOKENS:
            raise ValueError("its ids are out of range")
        return Vocabulary(pa.array(map(pieces.get, range(max(pieces) + 1)), pa.large_binary()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        kind = path.name if path.name in _READERS else _FILE
        raise RolltapeError(f"{path} is not a readable {kind}. Give the one that came with the model.") from error


def _from_tokenizer_json(path: Path) -> dict[int, bytes]:
    tokenizer = json.loads(path.read_bytes())
    vocab = tokenizer["model"]["vocab"]
    # Unigram models list (token, score) pairs in the order of their ids.
    ids = vocab if isinstance(vocab, dict) else {entry[0]: number for number, entry in enumerate(vocab)}

    is_byte_level = "ByteLevel" in json.dumps(tokenizer["decoder"])
    to_bytes = _from_byte_level if is_byte_level else _from_sentencepiece
    pieces = {number: to_bytes(token) for token, number in ids.items()}

    for added in tokenizer["added_tokens"]:
        # Gemma's runs of spaces are added tokens. In a marker, such as <｜end▁of▁text｜>, the ▁ is part of its name.
        is_spaces = not is_byte_level and not added["content"].strip("▁")
        pieces[added["id"]] = _from_sentencepiece(added["content"]) if is_spaces else added["content"].encode()
    return pieces


def _from_vocab_json(path: Path) -> dict[int, bytes]:
    """As GPT-2 and OPT have it."""
    ids = json.loads(path.read_bytes())
    if "Ġ" not in ids:
        raise ValueError("it is not byte-level BPE")
    return {number: _from_byte_level(token) for token, number in ids.items()} | _added_beside(path)


def _from_tiktoken(path: Path) -> dict[int, bytes]:
    """As Kimi has it: a token in base64 and its id on each line."""
    lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
    return {int(number): base64.b64decode(token) for token, number in lines} | _added_beside(path)


def _added_beside(path: Path) -> dict[int, bytes]:
    config = path.with_name("tokenizer_config.json")
    added = json.loads(config.read_bytes()).get("added_tokens_decoder", {}) if config.is_file() else {}
    return {int(number): token["content"].encode() for number, token in added.items()}


_READERS: dict[str, Callable[[Path], dict[int, bytes]]] = {
    _FILE: _from_tokenizer_json,
    "vocab.json": _from_vocab_json,
    "tiktoken.model": _from_tiktoken,
}
_UNREAD = ("tokenizer.model", "tekken.json")
_NONE_READABLE = f"no tokenizer in a form that rolltape reads ({', '.join(_READERS)})"
_CONVERT = f"Save a {_FILE} with transformers' AutoTokenizer and save_pretrained, and pass it to --tokenizer"


def _from_byte_level(token: str) -> bytes:
    return token.translate(_BYTE_OF).encode("latin-1", "replace")


def _from_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
