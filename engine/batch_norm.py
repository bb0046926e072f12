"""Batch norm that accepts any micro-batch."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm


class _AcceptsSingleValues(_BatchNorm):
    """One value a channel has no variance, so it is normalised by the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.track_running_stats and input.numel() == input.shape[1]:
            assert self.running_mean is not None
            assert self.running_var is not None
            # Copies, since a later micro-batch may move the originals.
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
    for module in model.modules():
        module.__class__ = _TOLERANT.get(type(module), type(module))


def set_momentum(model: nn.Module, momentum: float) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.momentum = momentum
