"""Refusing non-finite outputs, which argmax and thresholds would turn into plausible answers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class NonFiniteOutputError(Exception):
    """A model's outputs hold NaN, or have overflowed."""


def require_finite(*values: Any) -> None:
    """Check all the tensors, with one host sync. Masks may use -inf, so it may occur."""
    tensors = filter(torch.is_tensor, tree_leaves(values))
    peaks = [each.max().float() for each in tensors if each.is_floating_point() and each.numel()]
    if peaks and not torch.stack([peak.to(peaks[0].device) for peak in peaks]).isfinite().all():
        raise NonFiniteOutputError


@contextmanager
def finite_outputs(model: nn.Module) -> Iterator[None]:
    """Within the block, check what `forward` returns; or its children, if the model has none."""
    has_forward = type(model).forward is not nn.Module.forward
    with ExitStack() as hooks:
        for module in [model] if has_forward else model.children():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                hook = module.register_forward_hook(lambda _, __, output: require_finite(output))
                hooks.enter_context(hook)
        yield
