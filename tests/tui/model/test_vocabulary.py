import json

import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.tui.model.vocabulary import Vocabulary, named_vocabulary, vocabulary_of
from tests.tui.stage import STORY, encode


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
