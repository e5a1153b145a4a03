"""A replay stops on other weights or another tokenizer than were recorded, and only then."""

from dataclasses import replace

import pytest

from rolltape.replayer.backends.identity import check_tokenizer, check_weights
from rolltape.replayer.driver import replay
from rolltape.replayer.job import Job
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from tests.support.models import change_tensors

PARTS = "norm=aa o_proj:0-3/4=bb"


def check(version=0, embedding="ee", parts=PARTS, in_float16=False, **recorded):
    engine = Engine(**{"weights_digest": "ee", "part_digests": PARTS} | recorded)
    events = [Event(0, "weights", 2, {"weights_digest": "ee", "part_digests": "norm=aa o_proj:0-3/4=cc"})]
    job = Job("reference", "source", [], "output", "model", recorded=engine, events=events)
    check_weights(job, version, "ckpt", in_float16, embedding, parts)


def test_each_version_is_held_against_its_own_digests():
    check(version=1)
    check(version=3, parts="norm=aa o_proj:0-3/4=cc")
    with pytest.raises(RolltapeError, match=r"recorded as version 2: they differ in o_proj\."):
        check(version=2)


@pytest.mark.parametrize(
    "unlike",
    [
        {"part_digests": None, "parts": "norm=zz"},  # a trace from before these digests
        {"parts": "norm=aa"},  # quantized linear layers
        {"parts": "o_proj:0-1/2=zz"},  # the first stage of a pipeline
    ],
)
def test_what_only_one_side_could_read_is_passed_over(unlike):
    check(**unlike)
    with pytest.raises(RolltapeError, match=r"differ in embedding\."):
        check(embedding="zz", **unlike)


def test_a_dummy_start_stops_a_replay_unless_real_weights_were_loaded_in_time():
    dummy = {"arguments": {"load_format": "dummy"}}
    check(**dummy)
    check(embedding="zz", in_float16=True)
    for unproven in ({"embedding": "zz"}, {"in_float16": True}):
        with pytest.raises(RolltapeError, match="dummy weights"):
            check(**dummy, **unproven)


@pytest.mark.engine
def test_a_checkpoint_that_differs_in_one_late_linear_layer_is_refused(recording, tmp_path):
    other = change_tensors(recording.engine.model, tmp_path / "other", "model.layers.1.self_attn.v_proj.weight")
    # No other part is named, though transformers holds its weights otherwise than vLLM does.
    with pytest.raises(RolltapeError, match=r"version 0: they differ in v_proj\."):
        replay(recording, tmp_path / "out", engine="transformers", model=other, settings={"dtype": "bfloat16"})
    assert not (tmp_path / "out").exists()


def test_another_tokenizer_is_refused_unless_the_user_means_it():
    job = Job("reference", "source", [], "output", "model", recorded=Engine(tokenizer_digest="aa"))
    check_tokenizer(job, "mine", "aa")
    check_tokenizer(replace(job, check_identity=False), "mine", "zz")
    with pytest.raises(RolltapeError, match="tokenizer of mine is not the one that was recorded"):
        check_tokenizer(job, "mine", "zz")
