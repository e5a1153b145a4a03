"""The two sides build the model differently: RoPE, a sliding window, and the like."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.signals.logits import is_offset

# What transformers and vLLM fall back on when they do not find the model's own.
_DEFAULT_ROPE_BASE = 10_000.0
_MOST_TRIED = 6
_POSITIONAL = re.compile("rope|sliding_window|max_position")
_NOT_IN_THE_LOGITS = re.compile("token_id|cache|output|return")


def find(case: Case) -> Explanation | None:
    among = case.usable & (case.lag == 0)
    if among.sum() < 100 or case.agrees(among) or is_offset(case):
        return None

    low, high = np.quantile(case.depths[among], [0.2, 0.6])
    early = among & (case.depths <= low)
    late = among & (case.depths >= high)
    # Rounding builds up with depth too, but slowly.
    if case.level(late) < 2.5 * case.level(early):
        return None

    evidence = (
        f"The mean |delta| grows from {case.mean(early):.3g} in the first {low:.0f} positions of the context "
        f"to {case.mean(late):.3g} from position {high:.0f} on."
    )
    fix = f"Give both sides the same RoPE and sliding-window settings, through {fixes_for(*case.sides).override_config}"
    suspects = [
        f"{name} is {ours} against {theirs}"
        for name, (ours, theirs) in case.settings.items()
        if _POSITIONAL.search(name)
    ]
    fix += f": {'; '.join(suspects)}." if suspects else "."
    figures = {"early": case.mean(early), "late": case.mean(late)}
    return Explanation(case.farther(late), evidence, fix, case.without(among), figures)


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    rope = context.config.get("rope_parameters") or {}
    own = context.config | {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope}

    values: list[tuple[str, Any]] = []
    if rope.get("rope_theta"):
        values.append(("rope_theta", _DEFAULT_ROPE_BASE))
    if rope.get("rope_type", "default") != "default":
        values.append(("rope_scaling", None))
    values += _recorded(context)

    distinct = [(name, value) for name, value in dict.fromkeys(values) if own.get(name, value) != value]
    for name, value in distinct[:_MOST_TRIED]:
        claim = f"builds the model with {name}={value}, where its configuration has {own[name]}"
        setting = f"{fixes_for(context.side).override_config}={json.dumps({name: own[name]})}"
        fix = f"Set {setting} on the {context.side.name}, or correct its config.json."
        yield Hypothesis("hf_overrides", {name: value}, claim, fix)


def _recorded(context: Context) -> Iterator[tuple[str, float]]:
    """This side's resolved values that the other does not share. Only numbers: text from a trace can name code."""
    theirs = context.case.other(context.side).engine.hf_config
    for name, value in context.side.engine.hf_config.items():
        if theirs.get(name) != value and isinstance(value, int | float) and not _NOT_IN_THE_LOGITS.search(name):
            yield name.removeprefix("rope_parameters."), value


CHECK = Check("model-config", "path", 80, find, hypotheses)
