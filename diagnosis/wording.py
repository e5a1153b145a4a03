"""A diagnosis in words."""

import textwrap

from rolltape.diagnosis.result import Cause, Diagnosis
from rolltape.traces.text import printable

_WIDTH = 110
_MOST_SUSPECTS = 12
_LAYERS = {"meaning": "what the logprobs mean", "path": "inference path", "objective": "RL objective", None: "unknown"}
_SIDES = {"baseline": "the baseline", "candidate": "the candidate", "both": "both sides", "unknown": "not known"}


def describe(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == "inconclusive":
        return "\n".join(
            ["inconclusive: too little was compared to look for a cause.", *_wrapped("", *diagnosis.reasons)]
        )
    if not diagnosis.causes:
        return f"{diagnosis.verdict}: there is nothing to explain."

    lines = [f"diverged. Causes, from {diagnosis.sampled_rollouts:,} rollouts and {diagnosis.sampled_tokens:,} tokens:"]
    for number, cause in enumerate(diagnosis.causes, 1):
        lines += ["", *_cause(number, cause)]

    # They matter only while something lacks a proven cause.
    if diagnosis.suspects and {"unexplained", "numerics"} & {cause.code for cause in diagnosis.causes}:
        lines += ["", "Settings that differ (suspects, not proof; rolltape bisect tests them):"]
        shown = list(diagnosis.suspects.items())[:_MOST_SUSPECTS]
        lines += [printable(f"   {name}: {ours} -> {theirs}")[:_WIDTH] for name, (ours, theirs) in shown]
        if more := len(diagnosis.suspects) - len(shown):
            lines.append(f"   and {more} more, in --json")

    if diagnosis.skipped:
        lines += ["", "Tests skipped:"]
        for why in dict.fromkeys(diagnosis.skipped.values()):
            codes = ", ".join(code for code, reason in diagnosis.skipped.items() if reason == why)
            lines += _wrapped("", f"{codes}: {why}.")
    return "\n".join(lines)


def _cause(number: int, cause: Cause) -> list[str]:
    lines = [f"{number}. {cause.code} ({_LAYERS[cause.layer]}): {cause.share:.0%} of the mismatch"]
    lines += _wrapped("at fault  ", _SIDES[cause.side]) + _wrapped("evidence  ", cause.evidence)
    if cause.rollout is not None:
        lines += _wrapped("look at   ", f"rollout {cause.rollout}, token {cause.position}")
    return lines + _wrapped("fix       ", cause.fix)


def _wrapped(label: str, *sentences: str) -> list[str]:
    # Flags stay whole, so that they can be copied.
    wrapper = textwrap.TextWrapper(_WIDTH, f"   {label}", " " * (3 + len(label)))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(printable(" ".join(sentences)))
