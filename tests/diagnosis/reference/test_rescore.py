"""The part of rescoring that needs no model."""

import numpy as np
import pytest

from rolltape.diagnosis.reference.rescore import Logits, reported_logprobs
from rolltape.diagnosis.signals.ids import Repeats
from rolltape.replayer.backends.reference.sketch import EXACT
from rolltape.replayer.backends.sampling import NEUTRAL


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, 4), ({"top_k": 2}, 2), ({"top_p": 0.75}, 3), ({"top_p": 0.3}, 1), ({"min_p": 0.6}, 2)],
)
def test_logprobs_are_renormalised_over_the_kept_tokens(settings, kept):
    chances = np.array([0.4, 0.3, 0.2, 0.1])
    values = np.log(np.pad(chances, (1, EXACT - 4), constant_values=(0.4, 1e-20)))[None].astype(np.float32)
    logits = Logits(values, np.ones((1, EXACT)), Repeats(np.zeros(values.shape), np.zeros(values.shape, bool)))

    reported = reported_logprobs(logits, NEUTRAL | {"temperature": 1} | settings)
    assert reported == pytest.approx(np.log(0.4 / chances[:kept].sum()), abs=1e-6)
