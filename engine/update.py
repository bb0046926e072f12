"""One update, as a transaction: it commits everything or leaves no trace."""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from halfstep.engine.batch_norm import accept_single_values
from halfstep.engine.buffers import BufferSnapshot
from halfstep.engine.contract import Batch, Losses, Model
from halfstep.engine.device import batch_length, is_out_of_memory, micro_batches
from halfstep.engine.diagnosis import watch_layers
from halfstep.engine.ema import Ema
from halfstep.engine.freezing import Freezer
from halfstep.engine.optimizer import Optimizer
from halfstep.engine.precision import LossScale, Precision
from halfstep.errors import RunError

log = logging.getLogger(__name__)


@dataclass
class Accumulation:
    """The micro-batches that a batch is split into. `auto` lets running out of memory add more."""

    steps: int = 1
    auto: bool = False

    def split_further(self, samples: int) -> None:
        size = math.ceil(samples / self.steps)
        if size == 1:
            raise RunError("Out of memory with one image at a time. Lower image_size.")
        if not self.auto:
            raise RunError(
                f"Out of memory with {size} images at a time. Use accumulation=auto, which keeps "
                "the batch and splits it further."
            )
        self.steps = min(2 * self.steps, samples)
        log.warning(f"Out of memory, so each batch is now split into {self.steps} micro-batches.")


class Outcome(NamedTuple):
    losses: dict[str, float]  # means over the whole batch
    gradient_norm: float  # before clipping
    loss_scale: float
    retries: int
    skipped_for: str | None = None  # where values first went non-finite


class _Attempt(NamedTuple):
    """What a forward and backward pass found. The gradients lie in the weights' `grad`."""

    losses: dict[str, float]
    gradient_norm: float
    unscale: float  # turns `grad` into the gradient of the batch's mean loss
    forward_is_finite: bool
    carried: list[Tensor]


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
    clip_norm: float | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        self.device = self.precision.device
        accept_single_values(self.model)
        self._buffers = BufferSnapshot(self.model)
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
            attempt = self._attempt(self._losses, batch, step, scale)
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

    def _attempt(
        self, losses_of: Callable[[Batch], Losses], batch: Batch, step: int, scale: float
    ) -> _Attempt | None:
        """Accumulate the batch's gradient, syncing with the host once. None if memory runs out."""
        tallies, carried = [], []
        try:
            parts = micro_batches(batch, self.accumulation.steps, self.device)
            for place, part in enumerate(parts):
                seed_draws(self.device, self.seed, step, place)
                with self.precision.autocast():
                    sums, count, carry = losses_of(part)
                terms = torch.stack(list(sums.values())).float()
                # The true count is not known yet, and raw sums would overflow fp16.
                (terms.sum() * (scale / self.batch_size)).backward()
                tallies.append(torch.cat([terms.detach(), terms.new_ones(1) * count]))
                if carry is not None:
                    carried.append(carry.detach())
            norms = [get_total_norm(each) for each in (self._gradients(), self._buffers.watched())]
            tally = torch.stack(tallies).sum(dim=0)
            readings = torch.cat([tally, torch.stack([norm.to(tally) for norm in norms])])
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise

        *totals, total_count, gradient_norm, buffer_norm = readings.tolist()
        divisor = total_count or 1.0
        unscale = self.batch_size / (scale * divisor)
        losses = {name: total / divisor for name, total in zip(sums, totals, strict=True)}
        forward_is_finite = math.isfinite(sum(totals) + buffer_norm)
        return _Attempt(losses, gradient_norm * unscale, unscale, forward_is_finite, carried)

    def _commit(self, attempt: _Attempt, step: int, scale: float) -> None:
        factor = attempt.unscale
        if self.clip_norm is not None and attempt.gradient_norm > self.clip_norm:
            factor *= self.clip_norm / attempt.gradient_norm
        torch._foreach_mul_(self._gradients(), factor)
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

    def _find_culprit(self, batch: Batch, step: int, scale: float, failed: _Attempt) -> str:
        """Repeat a failed attempt, uncompiled, looking at every layer."""
        with watch_layers(self.model) as findings:
            self._attempt(self.model.losses, batch, step, scale)
        self._roll_back()
        bad_losses = [name for name, value in failed.losses.items() if not math.isfinite(value)]
        if bad_losses and (not findings or findings[0].startswith("the gradient")):
            return f"the {bad_losses[0]} loss"
        if findings:
            return findings[0]
        return "the gradients' norm" if failed.forward_is_finite else "the model's buffers"

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.freezer.trainable if weight.grad is not None]

    def _clear_gradients(self) -> None:
        for weight in self.freezer.trainable:
            weight.grad = None


def seed_draws(device: torch.device, *position: int) -> None:
    """Key the default generators by position, so that draws need no saved state."""
    key = int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(key)  # torch.manual_seed is a hundred times slower.
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)
