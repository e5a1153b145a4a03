"""Values that are no logprobs: NaN, positive, or -inf away from the edge of a nucleus."""

import numpy as np

from rolltape.diagnosis.case import POSITIVE, Case
from rolltape.diagnosis.check import Check, Finding
from rolltape.diagnosis.result import Side

_FIXES = {
    "NaN": "Look for an overflow: use dtype=bfloat16 or float32 instead of float16, and check the weights for NaN.",
    "-inf": "A mask excludes these tokens: give both sides the same grammar, allowed ids, bad words and min_tokens.",
    "positive": "These are logits, not logprobs: set logprobs_mode=processed_logprobs, or apply log_softmax.",
}


def find(case: Case) -> Finding | None:
    counts: dict[tuple[Side, str], int] = {}
    explained = case.open & ~case.usable
    for side in case.sides:
        values = side.logprobs[case.open]
        kinds = {"NaN": np.isnan(values), "-inf": np.isneginf(values), "positive": values > POSITIVE}
        counts |= {(side.name, kind): int(found.sum()) for kind, found in kinds.items() if found.any()}
        # Where many are positive they are logits, and so are the negative ones.
        if kinds["positive"].sum() > 0.2 * len(values):
            explained = case.open
    if not counts:
        return None
    found = " and ".join(f"the {side} has {count:,} {kind} logprobs" for (side, kind), count in counts.items())
    side_name, kind = max(counts, key=lambda key: counts[key])
    at_fault: Side = "both" if len({side for side, _ in counts}) > 1 else side_name
    evidence = f"Among {case.open.sum():,} sampled tokens, {found}."
    return Finding(at_fault, evidence, _FIXES[kind], case.without(explained), {"tokens": sum(counts.values())}, True)


CHECK = Check("non-finite", "path", 55, find)
