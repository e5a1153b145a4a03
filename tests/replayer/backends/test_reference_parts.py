"""The parts of the reference that need no torch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.replayer.backends.reference import settings_of
from rolltape.replayer.backends.reference.batching import batches_of, build_tree, pieces_of
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError
from tests.support import make_rollout


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_tree_holds_each_prefix_once_and_a_node_sees_exactly_its_own(sequences):
    tree = build_tree([np.array(sequence) for sequence in sequences])
    assert len(tree.token_ids) == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    nodes = np.arange(len(tree.token_ids))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert tree.token_ids[(nodes <= node) & (node < tree.ends)].tolist() == sequence[: depth + 1]


def test_batches_keep_groups_whole_however_they_were_stored():
    rollouts = [make_rollout(n, prompt_token_ids=make_rollout(n % 5).prompt_token_ids) for n in range(20)]
    batches = list(batches_of((piece for rollout in rollouts for piece in pieces_of(rollout)), tokens=1))
    assert sorted(sorted(int(piece.rollout.id[1:]) for piece in batch) for batch in batches) == [
        list(range(first, 20, 5)) for first in range(5)
    ]


def test_settings(tmp_path):
    def resolved(**fields):
        return settings_of(Job("reference", "source", [], "output", "model", **fields), Reporter(tmp_path / "report"))

    settings = resolved(carried={"dtype": "float16", "hf_overrides": {"head_dtype": "float32"}, "quantization": "fp8"})
    assert (settings.dtype, settings.head_dtype, settings.hf_overrides) == ("auto", "float32", {})
    assert "quantization" in (tmp_path / "report").read_text()
    assert not resolved(carried={"trust_remote_code": True}).trust_remote_code
    assert resolved(settings={"trust_remote_code": True}).trust_remote_code
    with pytest.raises(RolltapeError, match="no setting block_size"):
        resolved(settings={"block_size": 16})
    with pytest.raises(RolltapeError, match="--mode forced"):
        resolved(mode="free")
