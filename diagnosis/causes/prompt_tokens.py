"""The two sides were not given the same tokens: a doubled BOS, another template, retokenised text."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import CAP, Case
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.result import Side
from rolltape.replayer.reference.tree import common_prefix
from rolltape.traces.columns import Array

_PASS_IDS = "Pass token ids between the trainer and the engine (prompt_token_ids, return_token_ids), never text."
_ONE_BOS = "The chat template already adds the BOS token: tokenise its output with add_special_tokens=False."


def find(case: Case) -> Finding | None:
    pairs = list(zip(case.baseline.rollouts, case.candidate.rollouts, strict=True))
    prompts = [row for row, (b, c) in enumerate(pairs) if not np.array_equal(b.prompt_token_ids, c.prompt_token_ids)]
    if rows := prompts:
        first = pairs[rows[0]]
        side, how, fix = _compare(first[0].prompt_token_ids, first[1].prompt_token_ids)
        evidence, position = f"The prompts differ in {len(rows)} of {len(pairs)} sampled rollouts: {how}.", 0
    elif rows := [row for row, (b, c) in enumerate(pairs) if not case.is_free and _rejoin(b.token_ids, c.token_ids)]:
        first, side, fix = pairs[rows[0]], "unknown", _PASS_IDS
        position = common_prefix(first[0].token_ids, first[1].token_ids)
        evidence = (
            f"In {len(rows)} of {len(pairs)} sampled rollouts the generated ids part and then meet again, "
            "as when text is decoded and tokenised anew."
        )
    else:
        return None
    rest = case.without(case.by_token(np.isin(np.arange(len(pairs)), prompts)))
    extra = CAP * case.weights[rows].sum()
    return Finding(side, evidence, fix, rest, {"rollouts": len(rows)}, True, extra, (first[0].id, position))


def _compare(baseline: Array, candidate: Array) -> tuple[Side, str, str]:
    both: list[tuple[Side, Array, Array]] = [("baseline", baseline, candidate), ("candidate", candidate, baseline)]
    for side, longer, shorter in both:
        if len(shorter) and np.array_equal(longer[1:], shorter):
            if longer[0] == longer[1]:
                return side, f"the {side}'s has its first token, id {longer[0]}, twice", _ONE_BOS
            fix = "Use the same add_special_tokens on both sides. " + _PASS_IDS
            return "unknown", f"only the {side}'s starts with id {longer[0]}", fix
    how = f"{len(baseline):,} against {len(candidate):,} tokens, parting at index {common_prefix(baseline, candidate)}"
    return "unknown", how, "Use one tokenizer and chat template. " + _PASS_IDS


def _rejoin(baseline: Array, candidate: Array) -> bool:
    """Whether the ids differ in the middle only. One entry lost at either end is a fault of alignment."""
    start, end = common_prefix(baseline, candidate), common_prefix(baseline[::-1], candidate[::-1])
    shorter = min(len(baseline), len(candidate))
    return start + end < shorter and end >= 4


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    """The trace may hold the prompt as it was sent, and not as the model saw it."""
    bos = context.facts["config"].get("bos_token_id")
    if isinstance(bos, int):
        yield Hypothesis("prefix", bos, f"saw a BOS token (id {bos}) before the prompt that its trace holds", _ONE_BOS)


CHECK = Check("prompt-tokens", "meaning", 10, find, hypotheses, structural=True)
