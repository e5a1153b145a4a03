"""The two sides build the model differently: RoPE, a sliding window, and the like."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis

_PREFIX = "model_config.hf_config."
# What transformers and vLLM fall back on when they do not find the model's own.
_DEFAULT_ROPE_BASE = 10_000.0
_MOST_TRIED = 6


def find(case: Case) -> Finding | None:
    among = case.usable & (case.lag == 0)
    if among.sum() < 100 or case.agrees(among):
        return None
    low, high = np.quantile(case.depths[among], [0.2, 0.6])
    early, late = among & (case.depths <= low), among & (case.depths >= high)
    # Rounding builds up with depth too, but slowly.
    if case.level(late) < 2.5 * case.level(early):
        return None
    evidence = (
        f"The mean |delta| grows from {case.mean(early):.3g} in the first {low:.0f} positions of the context "
        f"to {case.mean(late):.3g} from position {high:.0f} on."
    )
    suspects = case.settings_like("rope", "sliding_window", "max_position")
    listed = "; ".join(f"{name} is {ours} against {theirs}" for name, (ours, theirs) in suspects.items())
    fix = f"Give both sides the same RoPE and sliding-window settings, through hf_overrides{listed and ': '}{listed}."
    figures = {"early": case.mean(early), "late": case.mean(late)}
    return Finding(case.farther(late), evidence, fix, case.without(among), figures)


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    config = context.facts["config"]
    rope = config.get("rope_parameters") or {}
    own = config | {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope}
    values: list[tuple[str, Any]] = [("rope_theta", _DEFAULT_ROPE_BASE)] if rope.get("rope_theta") else []
    values += [("rope_scaling", None)] if rope.get("rope_type", "default") != "default" else []
    values += _recorded(context, own)
    distinct = {json.dumps([name, value]): (name, value) for name, value in values if value != own[name]}
    for name, value in list(distinct.values())[:_MOST_TRIED]:
        claim = f"builds the model with {name}={value}, where its configuration has {own[name]}"
        fix = (
            f"Set hf_overrides={json.dumps({name: own[name]})} on the {context.side.name}, or correct its config.json."
        )
        yield Hypothesis("hf_overrides", {name: value}, claim, fix)


def _recorded(context: Context, own: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """This side's resolved values that the other does not share. Only numbers: text from a trace can name code."""
    theirs = context.case.other(context.side).engine.config
    for setting, value in context.side.engine.config.items():
        name = setting.removeprefix(_PREFIX).removeprefix("rope_parameters.")
        bears_on_logits = not any(word in name for word in ("token_id", "cache", "output", "return"))
        differs = setting.startswith(_PREFIX) and theirs.get(setting) != value
        if differs and bears_on_logits and name in own and isinstance(value, int | float):
            yield name, value


CHECK = Check("model-config", "path", 80, find, hypotheses)
