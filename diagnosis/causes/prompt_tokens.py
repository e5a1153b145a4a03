"""The two sides were not given the same tokens: a doubled BOS, another template, retokenised text."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis, ids_finding
from rolltape.diagnosis.partings import are_retokenised, partings
from rolltape.diagnosis.result import Side
from rolltape.replayer.backends.reference.batching import common_prefix
from rolltape.traces.columns import Array

_PASS_IDS = "Pass token ids between the trainer and the engine (prompt_token_ids, return_token_ids), never text."
_ONE_BOS = "The chat template already adds the BOS token: tokenise its output with add_special_tokens=False."


def find(case: Case) -> Finding | None:
    return _prompts(case) or _retokenised(case)


def _prompts(case: Case) -> Finding | None:
    pairs = list(zip(case.baseline.rollouts, case.candidate.rollouts, strict=True))
    differs = np.array([not np.array_equal(b.prompt_token_ids, c.prompt_token_ids) for b, c in pairs])
    if not differs.any():
        return None
    baseline, candidate = pairs[differs.argmax()]
    side, how, fix = _compare(baseline.prompt_token_ids, candidate.prompt_token_ids)
    evidence = f"The prompts differ in {differs.sum()} of {len(pairs)} sampled rollouts: {how}."
    rest = case.without(case.by_token(differs))
    return ids_finding(rest, side, evidence, fix, np.flatnonzero(differs).tolist(), 0)


def _retokenised(case: Case) -> Finding | None:
    replaced = [parting for parting in partings(case) if not parting.is_gap]
    if not are_retokenised(replaced):
        return None
    evidence = (
        f"In {len(replaced)} of {len(case.weights)} sampled rollouts the generated ids part and then meet again, "
        "as when text is decoded and tokenised anew."
    )
    return ids_finding(
        case, "unknown", evidence, _PASS_IDS, [parting.row for parting in replaced], replaced[0].position
    )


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


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    """The trace may hold the prompt as it was sent, and not as the model saw it."""
    bos = context.facts["config"].get("bos_token_id")
    if isinstance(bos, int):
        yield Hypothesis("prefix", bos, f"saw a BOS token (id {bos}) before the prompt that its trace holds", _ONE_BOS)


CHECK = Check("prompt-tokens", "meaning", 10, find, hypotheses, structural=True)
