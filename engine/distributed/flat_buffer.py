"""Packing many tensors into one, so that a collective takes a few kernels and no allocation."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

Groups = Sequence[Sequence[Tensor]]  # A group of one dtype is copied by one kernel.


class FlatBuffer:
    """Holds fp32 values. It is allocated again only when the tensors' shapes change."""

    def __init__(self) -> None:
        self._shapes: list[list[torch.Size]] = []
        self._views: list[list[Tensor]] = []
        self._flat = torch.empty(0)

    def pack(self, groups: Groups, layouts: Groups | None = None) -> Tensor:
        """Every process must order the values alike, so give `layouts` if strides may differ."""
        shapes = [[tensor.shape for tensor in group] for group in groups]
        if shapes != self._shapes:
            self._allocate(layouts or groups)
            self._shapes = shapes
        for views, group in zip(self._views, groups, strict=True):
            if group:
                torch._foreach_copy_(views, list(group))
        return self._flat

    def unpack(self, groups: Groups) -> None:
        for views, group in zip(self._views, groups, strict=True):
            if group:
                torch._foreach_copy_(list(group), views)

    def _allocate(self, layouts: Groups) -> None:
        tensors = [tensor for group in layouts for tensor in group]
        *starts, total = accumulate((tensor.numel() for tensor in tensors), initial=0)
        self._shapes, self._views, self._flat = [], [], torch.empty(0)  # Free the old one first.
        self._flat = tensors[0].new_empty(total, dtype=torch.float32)
        # The fused copy needs equal strides on both sides.
        views = (
            self._flat.as_strided(each.shape, torch.empty_like(each, device="meta").stride(), start)
            for each, start in zip(tensors, starts, strict=True)
        )
        self._views = [[next(views) for _ in group] for group in layouts]
