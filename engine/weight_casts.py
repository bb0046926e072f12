"""Casting all convolutions' weights to half in one kernel, and their gradients back in another.

Autocast casts each weight where it is used, which is a fifth of the operations that a GPU's host
dispatches for an update. The values are the same, as long as a pass uses each weight once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.keep_fp32 import modules_in_fp32

_ALIGNMENT = 128  # in values; cuDNN's fastest kernels need aligned tensors


class WeightCasts:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype, in_fp32 = dtype, modules_in_fp32(model)
        # A subclass is left alone, since it may compute on its weight before autocast rounds it.
        self._slots = [
            (layer._parameters, name)
            for layer in model.modules()
            if type(layer) is nn.Conv2d and layer not in in_fp32
            for name, _ in layer.named_parameters(recurse=False)
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Wrap one forward pass, in which the layers hold the half copies of their weights."""
        weights = [owner[name] for owner, name in self._slots]
        try:
            self._assign(_Cast.apply(self._dtype, *weights) if weights else [])
            yield
        finally:
            self._assign(weights)

    def _assign(self, tensors: Sequence[Any]) -> None:
        for (owner, name), tensor in zip(self._slots, tensors, strict=True):
            owner[name] = tensor


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.weights, halves = weights, _copies(weights, weights, dtype)
        pairs = zip(halves, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(half for half, is_trained in pairs if not is_trained))
        return tuple(halves)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [each for each in gradients if each is not None]
        weights = [w for w, each in zip(ctx.weights, gradients, strict=True) if each is not None]
        cast = iter(_copies(present, weights, torch.float32) if present else ())
        return None, *(None if each is None else next(cast) for each in gradients)


def _copies(
    tensors: Sequence[Tensor], layouts: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Copy tensors into one new buffer, with the strides of the dense tensors in `layouts`."""
    sizes = (-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in layouts)
    *starts, total = accumulate(sizes, initial=0)
    flat = tensors[0].new_empty(total, dtype=dtype)
    copies = [
        flat.as_strided(each.shape, each.stride(), start)
        for each, start in zip(layouts, starts, strict=True)
    ]
    torch._foreach_copy_(copies, list(tensors))
    return copies
