"""One update, as a transaction: it commits everything or leaves no trace."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from halfstep.engine.batch_norm import accept_single_values
from halfstep.engine.buffers import BufferSnapshot
from halfstep.engine.contract import Batch, Losses, Model
from halfstep.engine.device import batch_length
from halfstep.engine.diagnosis import watch_layers
from halfstep.engine.ema import Ema
from halfstep.engine.freezing import Freezer
from halfstep.engine.gradients import Accumulation, Attempt, Gradients, gradients_of
from halfstep.engine.optimizer import Optimizer
from halfstep.engine.precision import LossScale, Precision
from halfstep.engine.sam import Sam


class Outcome(NamedTuple):
    losses: dict[str, float]  # means over the whole batch
    gradient_norm: float  # before clipping
    loss_scale: float
    retries: int
    skipped_for: str | None = None  # where values first went non-finite


@dataclass
class Updater:
    model: Model
    optimizer: Optimizer
    freezer: Freezer
    precision: Precision
    accumulation: Accumulation
    batch_size: int
    seed: int
    loss_scale: LossScale | None = None
    ema: Ema | None = None
    sam: Sam | None = None
    clip_norm: float | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        self.device = self.precision.device
        accept_single_values(self.model)
        self._buffers = BufferSnapshot(self.model)
        self._gradients = Gradients(
            self.precision, self.accumulation, self._buffers, self.batch_size, self.seed, self.sam
        )
        self._losses: Callable[[Batch], Losses] = self.model.losses
        if self.compile:
            # Inductor would otherwise drop the rounding that makes emulated half precision real.
            options = {"emulate_precision_casts": self.precision.is_emulated}
            self._losses = torch.compile(self.model.losses, options=dict(options))

    def update(self, batch: Batch, step: int) -> Outcome:
        """Learn from the batch that follows `step` others, or skip it and change nothing."""
        if self.freezer.apply(step):
            self.optimizer.allocate(self.freezer.trainable)
        self._buffers.take()
        scale = self.loss_scale.value if self.loss_scale else 1.0
        retries = 0
        while True:
            attempt = self._gradients.attempt(
                self._losses, self.freezer.trainable, batch, step, scale
            )
            if attempt and attempt.forward_is_finite and math.isfinite(attempt.gradient_norm):
                self._commit(attempt, step, scale)
                return Outcome(attempt.losses, attempt.gradient_norm, scale, retries)

            self._roll_back()
            if attempt is None:
                self.accumulation.split_further(batch_length(batch))
            elif attempt.forward_is_finite and self.loss_scale and scale > self.loss_scale.floor:
                scale = max(scale / 2, self.loss_scale.floor)
                retries += 1
            else:
                culprit = self._find_culprit(batch, step, scale, attempt)
                return Outcome(attempt.losses, attempt.gradient_norm, scale, retries, culprit)

    def stateful(self) -> dict[str, Any]:
        """All that an update changes, by its name in a checkpoint."""
        parts = {
            "model": self.model,
            "optimizer": self.optimizer,
            "ema": self.ema,
            "loss_scale": self.loss_scale,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _commit(self, attempt: Attempt, step: int, scale: float) -> None:
        factor = attempt.unscale
        if self.clip_norm is not None and attempt.gradient_norm > self.clip_norm:
            factor *= self.clip_norm / attempt.gradient_norm
        if factor != 1:
            torch._foreach_mul_(gradients_of(self.freezer.trainable), factor)
        self.optimizer.step(step)
        self._clear_gradients()
        with torch.no_grad():
            self.model.after_update(attempt.carried)
        if self.ema:
            self.ema.update(step)
        if self.loss_scale:
            self.loss_scale.commit(scale)

    def _roll_back(self) -> None:
        """Weights change last, so only buffers and gradients need undoing."""
        self._buffers.restore()
        self._clear_gradients()

    def _find_culprit(self, batch: Batch, step: int, scale: float, failed: Attempt) -> str:
        """Repeat a failed attempt, uncompiled, looking at every layer."""
        with watch_layers(self.model) as findings:
            self._gradients.attempt(self.model.losses, self.freezer.trainable, batch, step, scale)
        self._roll_back()
        bad_losses = [name for name, value in failed.losses.items() if not math.isfinite(value)]
        if bad_losses and (not findings or findings[0].startswith("the gradient")):
            return f"the {bad_losses[0]} loss"
        if findings:
            return findings[0]
        return "the gradients' norm" if failed.forward_is_finite else "the model's buffers"

    def _clear_gradients(self) -> None:
        for weight in self.freezer.trainable:
            weight.grad = None
