"""The bytes that each token id stands for.

A tokenizer's own `decode` returns text, in which a token that splits a character is lost; the browser needs the bytes.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError

_FILE = "tokenizer.json"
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
    if path := _on_this_machine(name):
        return _read(path)
    from huggingface_hub import hf_hub_download

    try:
        return _read(Path(hf_hub_download(name, _FILE)))
    except (OSError, ValueError) as error:
        problem = str(error).strip().splitlines()[0]
        raise RolltapeError(
            f"cannot get the tokenizer {name}: {problem} Give a hub name, a model's directory or a {_FILE}."
        ) from error


def vocabulary_of(engines: list[Engine]) -> Vocabulary:
    """The tokenizer that the engines name, if it is on this machine. A trace never starts a download."""
    names = [name for engine in engines for name in (engine.tokenizer, engine.model) if name]
    path = next(filter(None, map(_on_this_machine, names)), None)
    why = f"The tokenizer of {names[0]} is not on this machine" if names else "The trace names no model"
    try:
        if path:
            return _read(path)
    except RolltapeError:
        why = f"{path} cannot be read"
    return Vocabulary(hint=f"{why}, so tokens are shown as ids. Pass --tokenizer with a hub name or a path.")


def _on_this_machine(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        local = next((path for path in (Path(name), Path(name) / _FILE) if path.is_file()), None)
        cached = local or try_to_load_from_cache(name, _FILE)
    except (OSError, ValueError):  # neither a path nor a hub name
        return None
    return Path(cached) if isinstance(cached, str | Path) else None


def _read(path: Path) -> Vocabulary:
    try:
        return Vocabulary(_table(json.loads(path.read_bytes())))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RolltapeError(f"{path} is not a readable {_FILE}. Give the one that came with the model.") from error


def _table(tokenizer: dict[str, Any]) -> pa.LargeBinaryArray:
    vocab = tokenizer["model"]["vocab"]
    # Unigram models list (token, score) pairs in the order of their ids.
    ids = vocab if isinstance(vocab, dict) else {entry[0]: number for number, entry in enumerate(vocab)}
    to_bytes = _from_byte_level if "ByteLevel" in json.dumps(tokenizer["decoder"]) else _from_sentencepiece
    added = {token["id"]: token["content"].encode() for token in tokenizer["added_tokens"]}
    pieces = {number: to_bytes(token) for token, number in ids.items() if number not in added} | added
    return pa.array(map(pieces.get, range(max(pieces) + 1)), pa.large_binary())


def _from_byte_level(token: str) -> bytes:
    return token.translate(_BYTE_OF).encode("latin-1", "replace")


def _from_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
