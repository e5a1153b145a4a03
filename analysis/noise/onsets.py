"""Where rollouts that began bit for bit alike first differ.

Two copies of an engine drift apart by rounding once anything differs, so a fault at one position leaves little more
than rounding behind it. It shows in that every rollout parts at that position, and by more than it differs later.
"""

from dataclasses import dataclass

import numpy as np

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.deltas import Deltas
from rolltape.analysis.noise.groupings import ObservedTokens
from rolltape.analysis.pairing.ragged import Columns, first_in
from rolltape.analysis.summary import Finding
from rolltape.traces.columns import Array, offsets_of, ranges
from rolltape.traces.text import counted

# Another order of summing in the softmax alone moves a logprob by less.
_ALIKE_NATS = 1e-6


@dataclass(frozen=True)
class Onsets(Columns):
    position: Array
    context: Array
    size: Array
    expected: Array


def onsets_of(deltas: Deltas) -> Onsets:
    aligned = deltas.aligned
    rows = np.flatnonzero(aligned.lengths)
    alike = rows[deltas.size[aligned.offsets[rows]] <= _ALIKE_NATS]
    # Otherwise the sides round apart from the start, and these rollouts merely open with a certain token.
    rows = alike if 2 * len(alike) > len(rows) else alike[:0]

    starts, lengths = aligned.offsets[rows], aligned.lengths[rows]
    positions = first_in(np.flatnonzero(deltas.size[ranges(starts, lengths)] > _ALIKE_NATS), offsets_of(lengths))
    rows, positions = rows[positions > 0], positions[positions > 0]

    tokens = aligned.offsets[rows] + positions
    return Onsets(
        position=positions,
        context=positions + aligned.baseline["prompt_tokens"].to_numpy()[rows],
        size=deltas.size[tokens],
        expected=(1 - deltas.probability[tokens]) * deltas.body[rows],
    )


def shared_onset(onsets: Onsets, tokens: ObservedTokens, usual: float) -> Finding | None:
    """`usual` is the noise that the pair would be allowed without a control, over the model's."""
    differing = tokens.size > _ALIKE_NATS
    level = tokens.spread[differing].sum() / max(tokens.expected[differing].sum(), 1e-30)
    # A kernel that takes over at one length parts all rollouts there too, but by no more than it does later.
    later = parameters.ONSET_MARGIN * np.clip(level, usual / 2, usual)

    for places, where in [(onsets.position, "position {:,}"), (onsets.context, "a context of {:,} tokens")]:
        place = int(np.bincount(places, minlength=1).argmax())
        # Any change to the decode kernels alone parts them at position 1.
        there = onsets.take((places == place) & (onsets.position > 1))
        # Siblings have sampled other tokens by then, unless they are copies.
        distinct = len(np.unique(there.size))
        if 2 * len(there.size) <= len(places) or distinct < parameters.FEWEST_PROMPTS:
            continue

        allowed = later * np.exp(parameters.ONSET_ERRORS * parameters.NOISE_DEVIATIONS[0] / np.sqrt(distinct))
        if there.size.mean() > allowed * there.expected.mean() + parameters.EQUAL_NATS:
            message = (
                f"{counted(len(there.size), 'rollout')} are equal up to {where.format(place)}, and there differ by "
                f"{there.size.mean():.2g} nats on average; rounding accounts for at most "
                f"{allowed * there.expected.mean():.2g}."
            )
            return Finding("spread", True, len(there.size), len(there.size), message, grouping="position")
    return None
