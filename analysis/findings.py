"""What a comparison met besides deltas, in words. Nothing that it leaves out of the metrics goes unreported."""

from rolltape.analysis.summary import Finding
from rolltape.analysis.tally import Sighting
from rolltape.traces.text import counted

# By code, in order of importance: whether it makes the verdict "diverged" by itself, and the message.
_KINDS = {
    "prompt-differs": (True, "The prompts differ in {rollouts}."),
    "tokens-differ": (
        True,
        "The token ids differ in {rollouts}, compared up to there. If the candidate chose its own tokens, pass --free.",
    ),
    "length-differs": (True, "One side ends before the other in {rollouts}."),
    "non-finite": (
        True,
        "NaN, a positive logprob, or -inf away from the edge of the kept set: {tokens} in {rollouts}.",
    ),
    "fork-shifted": (False, "The distributions differ where the texts fork, in {rollouts}."),
    "fork": (False, "The texts fork with no sign that the distributions differ, in {rollouts}: chance or a near tie."),
    "baseline-only": (False, "Only the baseline has {rollouts} ({tokens}), not compared."),
    "candidate-only": (False, "Only the candidate has {rollouts} ({tokens}), not compared."),
    "cut-off": (False, "One side was interrupted in {rollouts}, compared as far as both go."),
    "edge-flip": (False, "Just outside one side's top-p, top-k or min-p set, and so -inf: {tokens} in {rollouts}."),
    "edge-shift": (
        False,
        "Above the floor, but within what a token crossing the edge of the kept set gives: {tokens} in {rollouts}.",
    ),
    "both-infinite": (False, "Both sides give -inf: {tokens} in {rollouts}."),
    "unknown-logprobs": (False, "The logprob is unknown on a side: {tokens} in {rollouts}, not compared."),
}
ONE_SIDED = ("baseline-only", "candidate-only")


def findings_of(sightings: dict[str, Sighting], expected: set[str]) -> list[Finding]:
    """`expected` are the one-sided codes that a replay of a subset, or a trainer's log, accounts for."""
    findings = []
    for code, (diverges, template) in _KINDS.items():
        if seen := sightings.get(code):
            message = template.format(rollouts=counted(seen.rollouts, "rollout"), tokens=counted(seen.tokens, "token"))
            message += " The other side is meant to hold only a subset." if code in expected else ""
            findings.append(Finding(code, diverges, seen.rollouts, seen.tokens, message, seen.rollout, seen.position))
    return findings
