"""Saving a model's buffers, so that a forward pass's changes to them can be undone."""

import torch
from torch import Tensor, nn


class BufferSnapshot:
    """Holds a copy of a model's buffers. `take` refreshes the copy, and `restore` puts it back."""

    def __init__(self, model: nn.Module) -> None:
        # Buffers are looked up by owner and name, since a module may replace the tensor itself.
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
        # A buffer that starts non-finite, such as an attention mask, is not checked for overflow.
        self._watched = [i for i in range(self._floats) if buffers[i].isfinite().all()]

    def take(self) -> None:
        self._copy(self._copies, self._buffers())

    def restore(self) -> None:
        self._copy(self._buffers(), self._copies)

    def watched(self) -> list[Tensor]:
        """Return the buffers that must still be finite after a forward pass."""
        buffers = self._buffers()
        return [buffers[index] for index in self._watched]

    def changes(self, *, with_counters: bool) -> list[Tensor]:
        """Return fp32 changes since `take`: of watched buffers, then of counters (or zeros)."""
        buffers = self._buffers()
        floats = [(buffers[index] - self._copies[index]).float() for index in self._watched]
        counters = range(self._floats, len(buffers))
        integers = [
            (buffers[index].long() - self._copies[index].long()).float() for index in counters
        ]
        return floats + [each if with_counters else each.zero_() for each in integers]

    @torch.no_grad()
    def apply_changes(self, changes: list[Tensor], averaged_over: int) -> None:
        """Apply all-reduced `changes` to the snapshot, averaging those of the float buffers."""
        buffers = self._buffers()
        indices = [*self._watched, *range(self._floats, len(buffers))]
        for index, change in zip(indices, changes, strict=True):
            change = change / averaged_over if index < self._floats else change.long()
            buffers[index].copy_(self._copies[index] + change)

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in (slice(self._floats), slice(self._floats, None)):
            if targets[group]:
                torch._foreach_copy_(targets[group], sources[group])
