"""Workarounds for bugs in oneDNN's channels-last convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.engine.cpu.weight_gradients import conv2d

_WIDEST_VECTOR = 16  # floats in an AVX-512 register


def adapt_convolutions(model: nn.Module) -> None:
    """Switch the model's plain Conv2d layers to a subclass with the workarounds, in place."""
    for module in model.modules():
        if type(module) is nn.Conv2d and module.padding_mode == "zeros":
            module.__class__ = _AdaptedConv


class _AdaptedConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        stride, padding = self.stride, self.padding
        is_pointwise = self.kernel_size == (1, 1) and padding == (0, 0)
        if is_pointwise and stride != (1, 1) and self.weight.shape[1] < _WIDEST_VECTOR:
            # oneDNN corrupts memory in a strided 1×1 convolution with so few input channels.
            input, stride = input[..., :: stride[0], :: stride[1]], (1, 1)
        is_half = torch.is_autocast_enabled("cpu")
        if is_half and self._kernel_exceeds(input):
            # oneDNN's bf16 weight gradient then reads out of bounds, unless the input is padded.
            input, padding = F.pad(input, self._reversed_padding_repeated_twice), (0, 0)
        convolve = F.conv2d if is_half else conv2d
        return convolve(input, self.weight, self.bias, stride, padding, self.dilation, self.groups)

    def _kernel_exceeds(self, input: Tensor) -> bool:
        """Whether the kernel is taller or wider than the feature map."""
        sides = zip(input.shape[-2:], self.kernel_size, self.dilation, strict=True)
        return any(side <= (size - 1) * dilation for side, size, dilation in sides)
