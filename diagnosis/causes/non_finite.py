"""Values that are no logprobs: NaN, positive, or -inf away from the edge of a nucleus."""

import numpy as np

from rolltape.diagnosis.case import POSITIVE, Case
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.result import Blame


def find(case: Case) -> Explanation | None:
    counts: dict[tuple[Blame, str], int] = {}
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

    blame, commonest = max(counts, key=lambda key: counts[key])
    fixes = {
        "NaN": "Look for an overflow: use dtype=bfloat16 or float32 instead of float16, and check the weights for NaN.",
        "-inf": "A mask excludes them: give both sides the same grammar, allowed ids, bad words and min_tokens.",
        "positive": f"These are logits, not logprobs: {fixes_for(getattr(case, blame)).not_logits}.",
    }
    if len({side for side, _ in counts}) > 1:
        blame = "both"

    found = " and ".join(f"the {side} has {count:,} {kind} logprobs" for (side, kind), count in counts.items())
    evidence = f"Among {case.open.sum():,} sampled tokens, {found}."
    figures: dict[str, float] = {"tokens": sum(counts.values())}
    return Explanation(blame, evidence, fixes[commonest], case.without(explained), figures, certain=True)


CHECK = Check("non-finite", "path", 55, find)
