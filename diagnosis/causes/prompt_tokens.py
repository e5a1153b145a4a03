"""The two sides were not given the same tokens: a doubled BOS, another template, retokenised text."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis, explain_ids
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.result import Blame
from rolltape.diagnosis.signals.ids import are_retokenised, forks_of
from rolltape.replayer.backends.reference.batching import common_prefix

_ONE_BOS = "The chat template already adds the BOS token: tokenise its output with add_special_tokens=False."


def find(case: Case) -> Explanation | None:
    return _prompts(case) or _retokenised(case)


def _prompts(case: Case) -> Explanation | None:
    differs = [not np.array_equal(one.prompt_token_ids, other.prompt_token_ids) for one, other in case.pairs]
    rows = np.flatnonzero(differs).tolist()
    if not rows:
        return None

    blame, how, fix = _difference(case, rows[0])
    evidence = f"The prompts differ in {len(rows)} of {len(differs)} sampled rollouts: {how}."
    return explain_ids(case.without(case.by_token(differs)), blame, evidence, fix, rows, 0)


def _difference(case: Case, row: int) -> tuple[Blame, str, str]:
    """The side at fault, how the prompts differ, and the fix."""
    pass_ids = fixes_for(*case.sides).pass_ids
    for side in case.sides:
        longer, shorter = (one.rollouts[row].prompt_token_ids for one in (side, case.other(side)))
        if len(shorter) and np.array_equal(longer[1:], shorter):
            if longer[0] == longer[1]:
                return side.name, f"the {side.name}'s has its first token, id {longer[0]}, twice", _ONE_BOS

            how = f"only the {side.name}'s starts with id {longer[0]}"
            return "unknown", how, f"Use the same add_special_tokens on both sides. {pass_ids}"

    baseline, candidate = (side.rollouts[row].prompt_token_ids for side in case.sides)
    how = f"{len(baseline):,} against {len(candidate):,} tokens, forking at index {common_prefix(baseline, candidate)}"
    return "unknown", how, f"Use one tokenizer and chat template. {pass_ids}"


def _retokenised(case: Case) -> Explanation | None:
    forks = [fork for fork in forks_of(case) if not fork.is_gap]
    if not are_retokenised(forks):
        return None

    evidence = (
        f"In {len(forks)} of {len(case.weights)} sampled rollouts the generated ids fork and then meet again, "
        "as when text is decoded and tokenised anew."
    )
    fix = fixes_for(*case.sides).pass_ids
    return explain_ids(case, "unknown", evidence, fix, [fork.row for fork in forks], forks[0].position)


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    """The trace may hold the prompt as it was sent, and not as the model saw it."""
    bos = context.config.get("bos_token_id")
    if isinstance(bos, int):
        yield Hypothesis("prefix", bos, f"saw a BOS token (id {bos}) before the prompt that its trace holds", _ONE_BOS)


CHECK = Check("prompt-tokens", "meaning", 10, find, hypotheses, structural=True)
