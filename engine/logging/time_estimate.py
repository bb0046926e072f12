"""Saying once, from its first updates, how long the whole run will take."""

import logging
import math
from collections.abc import Iterable
from statistics import median

from halfstep.engine.progress import Plan

log = logging.getLogger(__name__)

_MAX_STEPS, _MAX_SECONDS = 6, 15  # to watch, before estimating
_EVALUATION_COST = 0.4  # of an image, as a fraction of training on it: no backward pass, but NMS


class TimeEstimate:
    def __init__(self, plan: Plan, unfreeze_steps: Iterable[float]) -> None:
        self._plan = plan
        self._last_unfreeze = max((n for n in unfreeze_steps if n < plan.total_steps), default=0)
        self._per_image: list[float] = []
        self._seconds = 0.0
        self._is_done = False

    def updated(self, step: int, seconds: float) -> None:
        """Count the update that ended at `step`, and log the estimate once there are enough."""
        if self._is_done:
            return
        self._seconds += seconds
        self._per_image.append(seconds / self._plan.samples_at(step - 1))
        watched = len(self._per_image)
        is_enough = watched == _MAX_STEPS or (watched > 1 and self._seconds > _MAX_SECONDS)
        self._is_done = is_enough or step == self._plan.last_step
        if self._is_done and step < self._plan.total_steps:
            log.info(self._describe(step))

    def _describe(self, step: int) -> str:
        plan, first_step = self._plan, step - len(self._per_image)
        # The first update also pays for warming up, and perhaps for compiling.
        per_image = median(self._per_image[1:] or self._per_image)
        images = (plan.total_steps - step) * plan.samples / plan.steps_per_epoch
        evaluations = math.ceil((plan.total_steps - step) / plan.evaluate_every)
        images += evaluations * plan.validation_samples * _EVALUATION_COST
        subject = "The rest of the run" if first_step else "The whole run"
        text = f"{subject} will take about {_duration(self._seconds + per_image * images)}"
        if self._last_unfreeze >= step:
            text += " at this pace, and longer since more weights will be unfrozen"
        return f"{text}."


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
