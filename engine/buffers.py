"""Saving a model's buffers, so that a forward pass's changes to them can be undone."""

from collections.abc import Sequence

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
        self._counters = range(self._floats, len(buffers))

    def take(self) -> None:
        self._copy(self._copies, self._buffers())

    def restore(self) -> None:
        self._copy(self._buffers(), self._copies)

    def watched(self) -> list[Tensor]:
        """Return the buffers that must still be finite after a forward pass."""
        buffers = self._buffers()
        return [buffers[index] for index in self._watched]

    def changes(self, *, with_counters: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the changes since `take`: of watched buffers, and of counters (or else zeros)."""
        floats = _differences(*self._pairs(self._watched))
        now, before = ([each.long() for each in side] for side in self._pairs(self._counters))
        counters = _differences(now if with_counters else before, before)
        return [each.float() for each in floats], counters

    @torch.no_grad()
    def apply_changes(
        self, floats: list[Tensor], counters: list[Tensor], averaged_over: int
    ) -> None:
        """Apply all-reduced changes to the snapshot, averaging those of the float buffers."""
        if floats:
            torch._foreach_div_(floats, averaged_over)
        for changes, indices in ((floats, self._watched), (counters, self._counters)):
            if changes:
                buffers, copies = self._pairs(indices)
                torch._foreach_copy_(buffers, torch._foreach_add(copies, changes))

    def _pairs(self, indices: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        return [getattr(*self._slots[i]) for i in indices], [self._copies[i] for i in indices]

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in (slice(self._floats), slice(self._floats, None)):
            if targets[group]:
                torch._foreach_copy_(targets[group], sources[group])


@torch.no_grad()
def _differences(now: list[Tensor], before: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_sub(now, before)) if now else []
