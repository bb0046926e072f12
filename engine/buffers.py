"""Undoing what a forward pass does to a model's buffers."""

import torch
from torch import Tensor, nn


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        # By owner and name, since a module may replace a buffer instead of changing it in place.
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
        ]
        # Float buffers come first, so that each group copies in a few fused kernels.
        self._slots.sort(key=lambda slot: not getattr(*slot).is_floating_point())
        buffers = self._buffers()
        self._copies = [buffer.clone() for buffer in buffers]
        self._floats = sum(buffer.is_floating_point() for buffer in buffers)
        # A buffer that starts non-finite, such as a mask, is meant to be.
        self._watched = [i for i in range(self._floats) if buffers[i].isfinite().all()]

    def take(self) -> None:
        self._copy(self._copies, self._buffers())

    def restore(self) -> None:
        self._copy(self._buffers(), self._copies)

    def watched(self) -> list[Tensor]:
        """The buffers that a healthy forward pass leaves finite."""
        buffers = self._buffers()
        return [buffers[index] for index in self._watched]

    def changes(self, *, with_counters: bool) -> list[Tensor]:
        """Since `take`, in fp32: of the watched buffers, then of the integer ones or zeros."""
        buffers = self._buffers()
        floats = [(buffers[at] - self._copies[at]).float() for at in self._watched]
        counters = range(self._floats, len(buffers))
        return floats + [
            (buffers[at].long() - self._copies[at].long()).float() * with_counters
            for at in counters
        ]

    @torch.no_grad()
    def apply_changes(self, changes: list[Tensor], averaged_over: int) -> None:
        """Replace this process's changes with the sums that all processes made of theirs."""
        buffers = self._buffers()
        for at, change in zip(
            [*self._watched, *range(self._floats, len(buffers))], changes, strict=True
        ):
            buffers[at].copy_(
                self._copies[at] + (change / averaged_over if at < self._floats else change.long())
            )

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in (slice(self._floats), slice(self._floats, None)):
            if targets[group]:
                torch._foreach_copy_(targets[group], sources[group])
