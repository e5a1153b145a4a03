import json

import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.tui.model.vocabulary import Vocabulary, named_vocabulary, vocabulary_of
from rolltape.tui.passage import Passage, visible
from tests.tui.stage import STORY, encode

TEXTS = st.lists(
    st.sampled_from([" sea", "x", " ", "\n", "\t", "日", "é", "e\u0301", "😀", "👨‍👩‍👧", "❤️", "\x1b"])
).map("".join)


@given(text=TEXTS, width=st.integers(8, 30))
def test_lines_fit_and_hold_every_character_once(vocabulary, text, width):
    ids = encode(text)
    passage = Passage(vocabulary, ids)
    lines = [list(passage.runs(*line)) for line in passage.wrap(0, len(ids), width)]
    assert "".join(piece for line in lines for piece, _ in line) == visible(text)
    assert {token for line in lines for _, tokens in line for token in tokens} == set(range(len(ids)))
    for line in lines:
        whole = "".join(piece for piece, _ in line)
        assert sum(cell_len(piece) for piece, _ in line) == cell_len(whole) <= width
        assert "↵" not in whole[:-1]


@given(data=st.binary(max_size=40))
def test_any_bytes_can_be_shown(vocabulary, data):
    passage = Passage(vocabulary, np.frombuffer(data, np.uint8))
    assert passage.starts == sorted(passage.starts)
    assert (passage.starts[0], passage.starts[-1]) == (0, len(passage.text))
    assert not any(ord(character) < 32 or 0x7F <= ord(character) < 0xA0 for character in passage.text)
    passage.text.encode()


def test_tokens_that_split_a_character_share_it(vocabulary):
    passage = Passage(vocabulary, encode("1日2"))
    assert list(passage.runs(0, 3)) == [("1", range(1)), ("日", range(1, 4)), ("2", range(4, 5))]
    assert vocabulary.label(encode("日")[0]) == "\\xe6"
    assert vocabulary.label(encode(" sea")[0]) == "·sea"


def test_ids_stand_in_for_unknown_tokens(vocabulary):
    assert vocabulary.text(np.array([65, 99_999, -1])) == "A⟨99999⟩⟨-1⟩"
    assert Vocabulary().text(np.array([65, 7])) == "65 7 "


@pytest.mark.parametrize("unigram", [False, True])
def test_sentencepiece_vocabularies(tmp_path, unigram):
    tokens = ["▁caf", "<0xC3>", "<0xA9>", "<0x0A>"]
    vocab = [[token, 0.0] for token in tokens] if unigram else {token: id for id, token in enumerate(tokens)}
    added = [{"id": 4, "content": "<｜end▁of▁text｜>"}, {"id": 5, "content": "▁▁▁"}]
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"model": {"vocab": vocab}, "decoder": {"type": "Metaspace"}, "added_tokens": added}))
    assert named_vocabulary(str(file)).text(np.arange(6)) == " café\n<｜end▁of▁text｜>   "


@pytest.mark.parametrize(
    ("file", "content"), [("vocab.json", '{"Ġ": 0, "sea": 1}'), ("tiktoken.model", "IA== 0\nc2Vh 1\n")]
)
def test_models_without_a_tokenizer_json(tmp_path, file, content):
    (tmp_path / file).write_text(content, encoding="utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"2": {"content": "[EOS]"}}}')
    assert vocabulary_of([Engine(model=str(tmp_path))]).text(np.arange(3)) == " sea[EOS]"


def test_a_hub_model_without_a_tokenizer_json_is_asked_for_the_other_forms(tmp_path, monkeypatch):
    def download(name, file):
        """Stands in for the hub."""
        if not (tmp_path / file).exists():
            raise EntryNotFoundError("404")
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(RolltapeError, match="no tokenizer in a form"):
        named_vocabulary("nobody/nothing")
    (tmp_path / "tiktoken.model").write_text("c2Vh 0\n")
    assert named_vocabulary("nobody/nothing").text(np.arange(1)) == "sea"


def test_a_tokenizer_in_another_form_is_not_called_missing(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    assert "no tokenizer in a form that rolltape reads" in vocabulary_of([Engine(model=str(tmp_path))]).hint
    with pytest.raises(RolltapeError, match="save_pretrained"):
        named_vocabulary(str(tmp_path))


def test_the_first_tokenizer_on_this_machine_is_used(vocabulary, folder):
    found = vocabulary_of([Engine(model="/gone/checkpoint"), Engine(model=str(folder))])
    assert (found.text(encode(STORY)), found.hint) == (STORY, None)


@pytest.mark.parametrize("model", [None, "nobody/nothing", "/gone/checkpoint", "x" * 5000, "a\0b"], ids=range(5))
def test_a_missing_tokenizer_gives_a_hint(model):
    assert "--tokenizer" in vocabulary_of([Engine(model=model)]).hint


def test_a_broken_tokenizer_is_an_error_only_when_the_user_named_it(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "cannot be read" in vocabulary_of([Engine(model=str(tmp_path))]).hint
    with pytest.raises(RolltapeError, match="not a readable"):
        named_vocabulary(str(tmp_path))
    with pytest.raises(RolltapeError, match="cannot get the tokenizer"):
        named_vocabulary(str(tmp_path / "gone"))
