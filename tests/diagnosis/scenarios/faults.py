"""The scenarios. Each gives a baseline and a candidate, from a lab, the baseline's way of running, and a strength.

The baseline plays the engine and the candidate its replay in float32. A strength is 0 for strong and 1 for mild.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.diagnosis.scenarios.lab import ROLLOUTS, TOKENS, Pass

EXACT = Pass()
DRIFTS = (0.1, 0.04)
SCENARIOS = []


@dataclass
class Planted:
    baseline: list
    candidate: list
    weights: dict = field(default_factory=dict)  # the checkpoints that the user has
    config: dict = field(default_factory=dict)  # of the candidate's model


def scenario(title, *codes, side="candidate"):
    def register(plant):
        SCENARIOS.append((title, codes, side, plant))
        return plant

    return register


def mixed(first, second, rows):
    """`second` in these rows, and `first` in the others."""
    return [second[row] if row in rows else first[row] for row in range(ROLLOUTS)]


def stamped(rollouts, version_of):
    return [
        replace(r, version_starts=np.array([0]), versions=np.array([version_of(row)])) for row, r in enumerate(rollouts)
    ]


def versus(lab, engine, how=EXACT, batch="usual", **applied):
    return Planted(lab.rollouts(batch, engine), lab.rollouts(batch, how, **applied))


def across_update(lab, how, mild, **applied):
    """The first four rollouts are from before an update, as version 0."""
    old = lab.rollouts("usual", replace(how, drift=DRIFTS[mild]), **applied)
    return stamped(mixed(lab.rollouts("usual", how, **applied), old, range(4)), lambda row: int(row >= 4))


def checkpoints(lab, mild):
    return {0: lab.checkpoint(DRIFTS[mild]), 1: lab.name}


@scenario("no fault")
def healthy(lab, engine, mild):
    return versus(lab, engine, batch=["usual", "warm"][mild])


@scenario("no fault, with top-p or across an update")
def healthy_with_more(lab, engine, mild):
    if mild:
        return versus(lab, engine, batch="nucleus")
    return Planted(across_update(lab, engine, 0), across_update(lab, EXACT, 0), checkpoints(lab, 0))


@scenario("raw logprobs at T=0.7, 0.9", "raw-vs-processed")
def raw(lab, engine, mild):
    return versus(lab, engine, batch=["usual", "warm"][mild], temperature=1)


@scenario("top-p 0.8, 0.95 on the baseline only", "truncation")
def top_p(lab, engine, mild):
    declared = {"top_p": [0.8, 0.95][mild]}
    return Planted(lab.rollouts("nucleus", engine, declared), lab.rollouts("nucleus", EXACT, declared, top_p=1))


@scenario("undeclared top-k 10, 40", "truncation")
def top_k(lab, engine, mild):
    return versus(lab, engine, batch="warm", top_k=[10, 40][mild])


@scenario("shift by one in all rollouts, in 2", "alignment")
def shift(lab, engine, mild, **applied):
    planted = versus(lab, engine, **applied)
    for rollout in planted.candidate[: [ROLLOUTS, 2][mild]]:
        rollout.logprobs = np.append(rollout.logprobs[1:], 0)
    return planted


@scenario("0.0 on the last token, last token lost in 2", "alignment")
def last_token(lab, engine, mild):
    planted = versus(lab, engine)
    for rollout in planted.candidate[: [ROLLOUTS, 2][mild]]:
        rollout.logprobs[-1] = 0
        for name in ("token_ids", "logprobs", "top_ids", "top_logprobs") if mild else ():
            setattr(rollout, name, getattr(rollout, name)[:-1])
    return planted


@scenario("T=0.5, 0.64 for 0.7", "sampling-params")
def temperature(lab, engine, mild):
    return versus(lab, engine, temperature=[0.5, 0.64][mild])


@scenario("repetition penalty 1.2, 1.03", "sampling-params")
def repetition(lab, engine, mild):
    return versus(lab, engine, repetition_penalty=[1.2, 1.03][mild])


@scenario("presence penalty 1.2, 0.4", "sampling-params")
def presence(lab, engine, mild):
    return versus(lab, engine, presence_penalty=[1.2, 0.4][mild])


@scenario("doubled BOS in all rollouts, in 1", "prompt-tokens")
def doubled_bos(lab, engine, mild):
    doubled = lab.rollouts("usual", Pass(doubled_bos=True))
    return Planted(
        lab.rollouts("usual", engine), mixed(lab.rollouts("usual", EXACT), doubled, range([ROLLOUTS, 1][mild]))
    )


@scenario("prompt KV from before a large, a small update", "stale-cache")
def stale_cache(lab, engine, mild, **applied):
    stale = stamped(lab.rollouts("usual", Pass(cache_drift=DRIFTS[mild]), **applied), lambda row: 1)
    candidate = mixed(across_update(lab, EXACT, mild, **applied), stale, range(8, ROLLOUTS))
    for rollout in candidate[:2] + candidate[8:]:
        rollout.cached_tokens = len(rollout.prompt_token_ids) - 1
    return Planted(across_update(lab, engine, mild), candidate, checkpoints(lab, mild))


@scenario("a large, a small update not applied", "weights")
def missed_update(lab, engine, mild):
    stuck = stamped(lab.rollouts("usual", Pass(drift=DRIFTS[mild])), lambda row: int(row >= 4))
    return Planted(across_update(lab, engine, mild), stuck, checkpoints(lab, mild))


@scenario("another checkpoint throughout, far or near", "weights")
def other_checkpoint(lab, engine, mild):
    planted = versus(lab, engine, Pass(drift=DRIFTS[mild]))
    return replace(planted, weights={1: lab.checkpoint(DRIFTS[mild])})


@scenario("undeclared large, small update in mid-rollout", "weights")
def mid_rollout(lab, engine, mild):
    planted = versus(lab, engine)
    for row, (rollout, later) in enumerate(
        zip(planted.candidate, lab.rollouts("usual", Pass(drift=DRIFTS[mild])), strict=True)
    ):
        after = np.arange(TOKENS) >= 12 + 3 * row
        for name in ("logprobs", "top_ids", "top_logprobs"):
            setattr(rollout, name, np.where(after, getattr(later, name).T, getattr(rollout, name).T).T)
    return planted


@scenario("RoPE base 10,000, 60,000 for 100,000", "model-config")
def rope(lab, engine, mild, **applied):
    theta = [10_000, 60_000][mild]
    return lab.rope_theta and replace(
        versus(lab, engine, Pass(rope_theta=theta), **applied), config={"rope_theta": theta}
    )


@scenario("sliding window from the 20th, 40th token on", "model-config")
def window(lab, engine, mild):
    return versus(lab, engine, Pass(window=int(np.mean([len(prompt) for prompt in lab.prompts])) + [20, 40][mild]))


@scenario("float32 with a bfloat16, float16 head", "head-precision")
def head(lab, engine, mild):
    return engine == EXACT and versus(lab, engine, head_bits=[8, 11][mild])


@scenario("kernels with 5, 6 bits of precision", "numerics", side="baseline")
def numerics(lab, engine, mild, **applied):
    return engine != EXACT and versus(lab, Pass(bits=[5, 6][mild]), **applied)


@scenario("NaN in half of 4 rollouts, in one token", "non-finite")
def not_a_number(lab, engine, mild, **applied):
    planted = versus(lab, engine, **applied)
    for rollout in planted.candidate[: [4, 1][mild]]:
        rollout.logprobs[TOKENS // 2 : [TOKENS, TOKENS // 2 + 1][mild]] = np.nan
    return planted


@scenario("other random numbers in all rollouts, in 2", "seed", side="both")
def seed(lab, engine, mild):
    again = mixed(lab.rollouts("usual", EXACT), lab.rollouts("again", EXACT), range([ROLLOUTS, 2][mild]))
    return Planted(lab.rollouts("usual", engine), again)


@scenario("a third of rollouts one large, small update behind", "policy-lag", side="baseline")
def lag(lab, engine, mild):
    trainer = stamped(lab.rollouts("usual", EXACT), lambda row: 1)
    return Planted(across_update(lab, engine, mild), trainer, checkpoints(lab, mild))


@scenario("random noise that is no known cause", "unexplained")
def noise(lab, engine, mild):
    planted, random = versus(lab, engine), np.random.default_rng(lab.seed)
    for rollout in planted.candidate:
        rollout.logprobs *= np.exp(random.normal(0, [0.6, 0.2][mild], TOKENS)).astype(np.float32)
    return planted


@scenario("raw and RoPE base", "raw-vs-processed", "model-config")
def raw_and_rope(lab, engine, mild):
    return rope(lab, engine, mild, temperature=1)


@scenario("raw and coarse kernels", "raw-vs-processed", "numerics", side=None)
def raw_and_numerics(lab, engine, mild):
    return numerics(lab, engine, mild, temperature=1)


@scenario("raw and stale cache", "raw-vs-processed", "stale-cache")
def raw_and_stale(lab, engine, mild):
    return stale_cache(lab, engine, mild, temperature=1)


@scenario("raw and shift", "raw-vs-processed", "alignment")
def raw_and_shift(lab, engine, mild):
    return shift(lab, engine, mild, temperature=1)


@scenario("presence penalty and NaN", "sampling-params", "non-finite")
def penalty_and_nan(lab, engine, mild):
    return not_a_number(lab, engine, mild, presence_penalty=[1.2, 0.4][mild])


@scenario("temperature and undeclared top-k", "sampling-params", "truncation")
def temperature_and_top_k(lab, engine, mild):
    return versus(lab, engine, batch="warm", temperature=[1.3, 1.1][mild], top_k=10)
