"""One attempt at a batch's gradient: accumulated exactly, and read with one host sync."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from halfstep.engine.buffers import BufferSnapshot
from halfstep.engine.contract import Batch, Losses
from halfstep.engine.device import is_out_of_memory, micro_batches
from halfstep.engine.precision import Precision
from halfstep.engine.sam import Sam
from halfstep.errors import RunError

log = logging.getLogger(__name__)

MicroBatches = dict[int, Batch]  # by their place in the whole batch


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
        self.steps *= 2
        log.warning(f"Out of memory, so each batch is now split into {self.steps} micro-batches.")


class Attempt(NamedTuple):
    """What an attempt found. The gradients themselves lie in the weights' `grad`."""

    losses: dict[str, float]
    gradient_norm: float
    unscale: float  # turns `grad` into the gradient of the batch's mean loss
    forward_is_finite: bool
    carried: list[Tensor]


@dataclass
class _Tally:
    """What a pass has seen, still on the device."""

    names: list[str] = field(default_factory=list)
    rows: list[Tensor] = field(default_factory=list)  # a micro-batch's loss sums, then its count
    carried: list[Tensor] = field(default_factory=list)


@dataclass
class Gradients:
    precision: Precision
    accumulation: Accumulation
    buffers: BufferSnapshot
    batch_size: int
    seed: int
    sam: Sam | None = None

    def attempt(
        self,
        losses_of: Callable[[Batch], Losses],
        weights: Sequence[Tensor],
        batch: Batch,
        step: int,
        scale: float,
    ) -> Attempt | None:
        """None if memory runs out."""
        device = self.precision.device

        def accumulate(parts: MicroBatches, tally: _Tally) -> None:
            for place, part in parts.items():
                seed_draws(device, self.seed, step, place)
                with self.precision.autocast():
                    sums, count, carry = losses_of(part)
                terms = torch.stack(list(sums.values())).float()
                # The true count is not known yet, and raw sums would overflow fp16.
                (terms.sum() * (scale / self.batch_size)).backward()
                tally.names = list(sums)
                tally.rows.append(torch.cat([terms.detach(), terms.new_ones(1) * count]))
                if carry is not None:
                    tally.carried.append(carry.detach())

        tally, second_tally, ascent_norms = _Tally(), _Tally(), []
        try:
            for parts in self._split(batch):
                if self.sam is None:
                    accumulate(parts, tally)
                    continue
                with self.sam.ascent(weights):
                    accumulate(parts, tally)
                with self.sam.perturbed() as ascent_norm:
                    accumulate(parts, second_tally)
                ascent_norms.append(ascent_norm)
            checked = (
                gradients_of(weights),
                self.buffers.watched(),
                ascent_norms,
                second_tally.rows,
            )
            norms = [
                get_total_norm(each) if each else tally.rows[0].new_zeros(()) for each in checked
            ]
            readings = torch.cat([torch.stack(tally.rows).sum(dim=0), torch.stack(norms)])
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        return self._interpret(readings.tolist(), tally, scale)

    def _split(self, batch: Batch) -> list[MicroBatches]:
        """The micro-batches, in groups that share one SAM perturbation."""
        groups = self.sam.perturbations if self.sam else 1
        per_group = math.ceil(self.accumulation.steps / groups)
        grouped: dict[int, MicroBatches] = {}
        for place, part in micro_batches(batch, groups * per_group, self.precision.device).items():
            grouped.setdefault(place // per_group, {})[place] = part
        return list(grouped.values())

    def _interpret(self, readings: list[float], tally: _Tally, scale: float) -> Attempt:
        *sums, count, gradient_norm, buffer_norm, ascent_norm, second_losses = readings
        if not math.isfinite(ascent_norm):
            # SAM's first gradient overflowed, which a retry can mend; the rest only follows.
            gradient_norm, second_losses = ascent_norm, 0.0
        divisor = count or 1.0
        unscale = self.batch_size / (scale * divisor)
        losses = {name: total / divisor for name, total in zip(tally.names, sums, strict=True)}
        forward_is_finite = math.isfinite(sum(sums) + buffer_norm + second_losses)
        return Attempt(losses, gradient_norm * unscale, unscale, forward_is_finite, tally.carried)


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def seed_draws(device: torch.device, *position: int) -> None:
    """Key the default generators by position, so that draws need no saved state."""
    key = int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(key)  # torch.manual_seed is a hundred times slower.
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)
