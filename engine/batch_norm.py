"""Batch norm that works on a single value per channel, and under activation checkpointing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from halfstep.engine.mixins import mix_in


class _AdaptedNorm(_NormBase):
    """Leaves the running statistics alone in two cases, and otherwise changes nothing.

    A single value per channel has no variance, so the running statistics normalise it. A pass that
    activation checkpointing repeats has already been counted in them.
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and self.track_running_stats):
            return super().forward(input, *args, **kwargs)
        is_single = input.numel() == self.num_features
        if not (is_single or _is_recomputing()):
            return super().forward(input, *args, **kwargs)
        # Copies are also safe from a later forward pass that runs before this one's backward.
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        self._set_statistics(*(None if x is None else x.clone() for x in (mean, variance, count)))
        self.training = not is_single
        try:
            return super().forward(input, *args, **kwargs)
        finally:
            self.training = True
            self._set_statistics(mean, variance, count)

    def _set_statistics(self, *statistics: Tensor | None) -> None:
        self.running_mean, self.running_var, self.num_batches_tracked = statistics


def _is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as torch's ModuleTracker tells."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def adapt_norms(model: nn.Module) -> None:
    """Adapt the model's norm layers in place, including subclasses with their own `forward`."""
    for module in model.modules():
        # SyncBatchNorm counts the other processes' values too, and they wait for it.
        if isinstance(module, _NormBase) and not isinstance(module, nn.SyncBatchNorm):
            mix_in(_AdaptedNorm, module)


def set_momentum(model: nn.Module, momentum: float) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.momentum = momentum
