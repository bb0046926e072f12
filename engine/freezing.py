"""Which weights are frozen, as a function of the step."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from halfstep.engine.contract import Model
from halfstep.engine.selection import select
from halfstep.errors import InputError

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    patterns: Sequence[str]
    until_step: float = math.inf
    lr_factor: float = 1.0


class Unfreeze(NamedTuple):
    """When a weight starts to learn, and how fast."""

    step: float = 0
    lr_factor: float = 1.0


def gradual_stages(model: Model, last_step: int, lr_factor: float) -> list[Stage]:
    """The last part learns at once; the others follow evenly, from the output down."""
    parts = list(model.parts())[-2::-1]
    return [
        Stage([part], math.ceil(last_step * place / len(parts)), lr_factor)
        for place, part in enumerate(parts, start=1)
    ]


class Freezer:
    """Frozen weights get no gradient, and their norm layers keep their statistics."""

    def __init__(self, model: Model, stages: Sequence[Stage] = (), warmup_steps: int = 0) -> None:
        self._model = model
        self._warmup_steps = warmup_steps
        self._weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.unfreezes = dict.fromkeys(self._weights, Unfreeze())
        # Where stages overlap, the one that ends last wins.
        for stage in sorted(stages, key=lambda stage: stage.until_step):
            for pattern in stage.patterns:
                for name in select(model, pattern, "freeze") & self._weights.keys():
                    self.unfreezes[name] = Unfreeze(stage.until_step, stage.lr_factor)
        self._boundaries = sorted({release.step for release in self.unfreezes.values()})
        if self._boundaries[0] > 0:
            raise InputError(
                "freeze: every weight starts frozen. Leave some, such as the head, out."
            )
        self._phase: int | None = None
        self.trainable: list[nn.Parameter] = []

    def apply(self, step: int) -> bool:
        """Set the model up to train at `step`, and tell whether the frozen set changed."""
        phase = sum(step >= boundary for boundary in self._boundaries)
        if phase == self._phase and self._model.training:
            return False
        frozen = {name for name, release in self.unfreezes.items() if step < release.step}
        for name, weight in self._weights.items():
            weight.requires_grad_(name not in frozen)
        self.trainable = [weight for weight in self._weights.values() if weight.requires_grad]
        self._model.train()
        for path, module in self._model.named_modules():
            if getattr(module, "track_running_stats", False) and self._is_frozen(path, frozen):
                module.eval()

        changed, self._phase = phase != self._phase, phase
        if changed and len(self._boundaries) > 1:
            count = sum(weight.numel() for weight in self.trainable)
            total = sum(weight.numel() for weight in self._weights.values())
            log.info(f"From step {step:,}, {count:,} of {total:,} parameters are trainable.")
        return changed

    def continue_from(self, step: int, earlier_releases: Mapping[str, float]) -> None:
        """When a resumed run changes the stages, a weight that they free is released now."""
        for name, release in self.unfreezes.items():
            if release.step <= step:
                self.unfreezes[name] = release._replace(step=min(earlier_releases[name], step))

    def unfreeze_steps(self) -> dict[str, float]:
        return {name: release.step for name, release in self.unfreezes.items()}

    def lr_factor(self, release: Unfreeze, step: int) -> float:
        """Released weights warm up, since their optimizer state starts empty."""
        if release.step == 0:
            return release.lr_factor
        warmth = (step - release.step + 1) / max(1, self._warmup_steps)
        return release.lr_factor * min(1.0, max(0.0, warmth))

    def _is_frozen(self, path: str, frozen: set[str]) -> bool:
        """A norm layer without weights of its own follows the nearest module around it."""
        while not (names := [n for n in self._weights if not path or n.startswith(f"{path}.")]):
            path = path.rpartition(".")[0]
        return frozen.issuperset(names)
