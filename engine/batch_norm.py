"""Batch norm that also works on a micro-batch with a single value per channel."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm


class _AcceptsSingleValues(_BatchNorm):
    """A single value per channel has no variance, so the running statistics normalise it."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.track_running_stats and input.numel() == input.shape[1]:
            assert self.running_mean is not None
            assert self.running_var is not None
            # Cloned, since a later forward pass may change the originals before backward runs.
            mean, variance = self.running_mean.clone(), self.running_var.clone()
            return F.batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


class TolerantBatchNorm1d(_AcceptsSingleValues, nn.BatchNorm1d): ...


class TolerantBatchNorm2d(_AcceptsSingleValues, nn.BatchNorm2d): ...


_TOLERANT: dict[type, type] = {
    nn.BatchNorm1d: TolerantBatchNorm1d,
    nn.BatchNorm2d: TolerantBatchNorm2d,
}


def accept_single_values(model: nn.Module) -> None:
    """Switch the model's plain batch norm layers to the tolerant classes, in place."""
    for module in model.modules():
        module.__class__ = _TOLERANT.get(type(module), type(module))


def set_momentum(model: nn.Module, momentum: float) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.momentum = momentum
