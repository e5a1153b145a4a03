"""Everything that is decided about a batch of paired rollouts: the one path for a whole trace and for one rollout."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.deltas import Deltas, deltas_of
from rolltape.analysis.divergence import find_divergences
from rolltape.analysis.forks import fork_severity
from rolltape.analysis.pairing.alignment import Aligned, Rules, align
from rolltape.analysis.pairing.ragged import counts_in, first_in, union
from rolltape.traces.columns import Array

# The severity of a fault that no amount of rounding gives, such as a NaN or another prompt.
CERTAIN = 1e6


@dataclass(frozen=True)
class Inspection:
    aligned: Aligned
    deltas: Deltas
    floors: Array  # [tokens]; |delta| / floor
    divergent: Array  # sorted flat indices
    first_divergence: Array  # [rollouts]; -1 for none
    # [rollouts]; the severity of what one token shows, and of what many do. 1 or more is a divergence.
    isolated: Array
    sustained: Array
    # By finding code, in order of importance: [rollouts] how many tokens it concerns, and the position of the first.
    findings: dict[str, tuple[Array, Array]]


def inspect(baseline: pa.RecordBatch, candidate: pa.RecordBatch, rules: Rules) -> Inspection:
    aligned = align(baseline, candidate, rules)
    deltas = deltas_of(aligned)
    with np.errstate(over="ignore"):
        floors = deltas.size / deltas.floor
    found = find_divergences(aligned, deltas, floors)
    divergent = union(found.tokens, deltas.non_finite)
    forked = aligned.tokens_differ & rules.free
    shift = fork_severity(aligned) if rules.free else np.zeros(len(forked))

    def located(tokens: Array) -> tuple[Array, Array]:
        return counts_in(tokens, aligned.offsets), first_in(tokens, aligned.offsets)

    findings = {
        "prompt-differs": (aligned.prompt_differs, np.zeros_like(aligned.lengths)),
        "tokens-differ": (aligned.tokens_differ & ~forked, aligned.lengths),
        "length-differs": (aligned.length_differs, aligned.lengths),
        "non-finite": located(deltas.non_finite),
        "fork-shifted": (shift >= 1, aligned.lengths),
        "fork": (forked & (shift < 1), aligned.lengths),
        "cut-off": (aligned.cut_off, aligned.lengths),
        "edge-flip": located(deltas.edge_flips),
        "edge-shift": located(found.edge_shifts),
        "both-infinite": located(deltas.both_infinite),
        "unknown-logprobs": located(deltas.unknown),
    }
    ends_apart = findings["tokens-differ"][0] | aligned.length_differs
    first = first_in(divergent, aligned.offsets)
    first = np.where((first < 0) & (ends_apart | (shift >= 1)), aligned.lengths, first)
    first[aligned.prompt_differs] = 0
    certain = aligned.prompt_differs | ends_apart | (findings["non-finite"][0] > 0)
    isolated = np.where(certain, CERTAIN, np.clip(np.maximum(found.spike, shift), 0, CERTAIN))
    return Inspection(aligned, deltas, floors, divergent, first, isolated, found.sustained, findings)
