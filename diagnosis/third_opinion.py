"""Brings the reference into an inquiry."""

from dataclasses import dataclass, replace

from rolltape.analysis.noise.model import HEALTHY_NOISE
from rolltape.diagnosis.case import Case
from rolltape.diagnosis.departures import Departures
from rolltape.diagnosis.inquiry import Inquiry
from rolltape.diagnosis.witness import Witness
from rolltape.replayer.backends.reference import ModelSettings, model_settings
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.checkpoints import locate
from rolltape.replayer.driver.arguments import carry_over, without_model
from rolltape.traces.errors import RolltapeError


@dataclass(frozen=True)
class ThirdOpinion:
    reference: Reference
    model: str | None
    checkpoints: dict[int, str]

    def apply(self, start: Inquiry) -> Inquiry:
        """The inquiry with each side's departures from the reference explained, and the reference in its case."""
        inquiry = start.copy()
        departures = self._fit(inquiry.case)
        undeclared = all(rollout.sampling.get("temperature") is None for rollout in inquiry.case.baseline.rollouts)
        # A dump may not say its temperature. If one side was found to apply one, the other should have too.
        if undeclared and len(fitted := set(departures.fitted("temperature"))) == 1:
            inquiry.case = _declaring(inquiry.case, fitted.pop())
            departures = self._fit(inquiry.case)
        departures.subtract(inquiry)
        case = inquiry.case = replace(inquiry.case, reference=departures.opinion())
        nearest = min(case.distances())
        if nearest > 2 * max(case.mean(), HEALTHY_NOISE * case.yardstick.mean()):
            if len(inquiry.found) == len(start.found):
                raise RolltapeError(
                    f"the one at hand is {nearest:.2g} nats a token from both traces, so it has other weights. "
                    "Give theirs with --model or --weights."
                )
            inquiry.case = replace(case, reference=None)
        return inquiry

    def _fit(self, case: Case) -> Departures:
        return Departures(Witness(case, self.reference, self._settings(case), self.checkpoints))

    def _settings(self, case: Case) -> ModelSettings:
        """The model as the baseline built it, at full precision."""
        engine = case.baseline.engine if case.baseline.engine.model else case.candidate.engine
        if not (name := self.model or engine.model or self.checkpoints.get(0)):
            raise RolltapeError("the traces do not say which it is. Name it with --model.")
        carried = carry_over(engine)[0]
        carried = carried if name == engine.model else without_model(carried, engine.model)
        return replace(model_settings(locate(name) or name, carried, {}), head_dtype=None, tokenizer=None)


def _declaring(case: Case, temperature: float) -> Case:
    rollouts = [replace(r, sampling=r.sampling | {"temperature": temperature}) for r in case.baseline.rollouts]
    return replace(case, baseline=replace(case.baseline, rollouts=rollouts))
