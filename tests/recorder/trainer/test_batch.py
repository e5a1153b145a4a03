"""However a trainer lays a batch out, TrainerLog gets the right tokens and logprobs, or refuses."""

import itertools
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.recorder.trainer.batch import Batch, unpad
from rolltape.replayer.environments import prepare
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from tests.support import make_rollout, write_trace
from tests.support.engines import V18

# A prompt's length, and a mask over the response, which may hold a tool's tokens and end in them.
EPISODES = st.lists(st.tuples(st.integers(2, 5), st.lists(st.booleans(), max_size=4)), min_size=1, max_size=4)


def rows_of(episodes):
    """Each token is unique, and its logprob is minus its id."""
    tokens = itertools.count(1)
    prompts = [[next(tokens) for _ in range(length)] for length, _ in episodes]
    masks = [[1, *map(int, mask)] for _, mask in episodes]
    return prompts, [[next(tokens) for _ in mask] for mask in masks], masks


def joined(lefts, rights):
    return [[*left, *right] for left, right in zip(lefts, rights, strict=True)]


def pad(rows, side):
    gaps = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
    return np.array(joined(gaps, rows) if side == "left" else joined(rows, gaps))


def negated(rows):
    return [[-float(token) for token in row] for row in rows]


def layouts(prompts, responses, masks):
    """By name: the arguments, and whether they must be taken."""
    ids, whole_masks = joined(prompts, responses), joined([[0] * len(prompt) for prompt in prompts], masks)
    found = {"rows": ((ids, None, masks, negated(responses)), {}, True)}
    found["whole rows"] = (ids, None, whole_masks, [row[1:] for row in negated(ids)]), {}, True

    for side in ("left", "right"):
        matrix, mask = pad(ids, side), pad(whole_masks, side)
        found[f"{side}, as wide"] = (matrix, matrix > 0, mask, -matrix), {}, True
        found[f"{side}, shifted"] = (matrix, matrix > 0, mask[:, 1:], -matrix[:, 1:]), {}, True
        for other in ("left", "right"):
            own = pad(masks, other), -pad(responses, other)
            found[f"{side}, with {other} by itself"] = (matrix, matrix > 0, *own), {}, False
            found[f"{side}, with logprobs {other} by itself"] = (matrix, matrix > 0, mask, own[1]), {}, False
    found["rows, with right by itself"] = (ids, None, pad(masks, "right"), -pad(responses, "right")), {}, False

    # Where a tool's last tokens stand in for the padding exactly, these are TRL's arrays for another batch.
    tails = [mask[::-1].index(1) for mask in masks]
    if any(tails) and len({len(prompt) + tail for prompt, tail in zip(prompts, tails, strict=True)}) == 1:
        del found["right, with left by itself"], found["right, with right by itself"]

    around = np.hstack([pad(prompts, "left"), pad(responses, "right")])
    trl = around, around > 0, pad(masks, "right"), -pad(responses, "right")
    found |= {"TRL": (trl, {"last_columns": True}, True), "TRL, unsaid": (trl, {}, False)}
    found["SkyRL"] = found["left, with left by itself"][0], {"last_columns": True}, True

    flat = np.concatenate(ids)
    packed = flat, None, np.concatenate(whole_masks), -flat[1:]
    found["positions"] = packed, {"position_ids": np.concatenate([np.arange(len(row)) for row in ids])}, True
    found["boundaries"] = packed, {"cu_seqlens": np.cumsum([0, *map(len, ids)])}, True
    return found


def logged(*tensors, **more):
    return [found.rollout for found in unpad(Batch(*tensors, **more), 0.0)]


@given(EPISODES)
def test_every_layout_is_read_rightly_or_refused(episodes):
    prompts, responses, masks = rows_of(episodes)
    generated = np.concatenate(responses)[np.concatenate(masks) == 1].tolist()
    for name, (arguments, options, must_be_taken) in layouts(prompts, responses, masks).items():
        try:
            rollouts = logged(*arguments, **options)
        except RolltapeError:
            assert not must_be_taken, name
            continue
        assert np.concatenate([rollout.token_ids for rollout in rollouts]).tolist() == generated, name
        assert np.concatenate([-rollout.logprobs for rollout in rollouts]).tolist() == generated, name
        assert {rollout.prompt_token_ids[0] for rollout in rollouts} == {prompt[0] for prompt in prompts}, name


def test_fields_padded_by_themselves_are_refused():
    batch = [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 0, 0]], [[1] * 6, [1] * 4 + [0] * 2], [[1, 0, 0], [1, 1, 1]]
    with pytest.raises(RolltapeError, match=r"cannot tell which tokens completion_mask means.*last_columns=True"):
        logged(*batch, [[-1, 0, 0], [-1, -2, -3]])


def test_packed_sequences_take_one_reward_each():
    rollouts = logged([1, 2, 3, 4, 0], None, [0, 1, 0, 1, 1], [0, -1, 0, -2, 0], cu_seqlens=[0, 2, 4], rewards=[1, 0])
    assert [(rollout.token_ids.tolist(), rollout.reward) for rollout in rollouts] == [([2], 1), ([4], 0)]


JAGGED = """
import sys, torch, rolltape

def jagged(rows, **options):
    return torch.nested.as_nested_tensor([torch.tensor(row, **options) for row in rows], layout=torch.jagged)

with rolltape.TrainerLog(sys.argv[1]) as log:
    logprobs = jagged([[-1, -2], [-3]], dtype=torch.bfloat16, requires_grad=True)
    rewards = [torch.tensor(1.0), torch.tensor(0.5)]
    log.add(jagged([[1, 2, 3, 4], [5, 6, 7, 8, 9]]), None, jagged([[1, 1], [1]]), logprobs, rewards=rewards)
"""


@pytest.mark.engine
def test_torchs_jagged_tensors(tmp_path):
    first = make_rollout(0, 2, prompt_token_ids=[1, 2], token_ids=[3, 4])
    write_trace(tmp_path, [first, make_rollout(1, 1, prompt_token_ids=[5, 6, 7, 8], token_ids=[9])])
    engine = prepare(V18)
    subprocess.run([engine.python, "-c", JAGGED, tmp_path], env=engine.variables(), check=True)
    found = [(r.id, r.logprobs.tolist(), r.reward) for r in Trace(tmp_path / "trainer").rollouts()]
    assert found == [("r0", [-1, -2], 1), ("r1", [-3], 0.5)]
