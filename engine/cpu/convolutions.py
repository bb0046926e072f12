"""Ways around weak spots of oneDNN's channels-last convolutions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDEST_VECTOR = 16  # floats
_PATCH_VALUES_AT_ONCE = 2**20
# Measured on AVX2, where its weight gradients reach half the rate of a matrix product, or less.
_HAS_SLOW_WEIGHT_GRADIENTS = torch.backends.cpu.get_cpu_capability() == "AVX2"
_WIDE_LAYER, _LARGE_MAP = 128, 128 * 128  # output channels; pixels


def adapt_convolutions(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Conv2d and module.padding_mode == "zeros":
            module.__class__ = _AdaptedConv


class _AdaptedConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        stride, padding = self.stride, self.padding
        is_pointwise = self.kernel_size == (1, 1) and padding == (0, 0)
        if is_pointwise and stride != (1, 1) and self.weight.shape[1] < _WIDEST_VECTOR:
            # oneDNN corrupts memory in a strided 1×1 convolution of so few channels.
            input, stride = input[..., :: stride[0], :: stride[1]], (1, 1)
        is_half = torch.is_autocast_enabled("cpu")
        if is_half and self._overhangs(input):
            # Its bf16 weight gradient reads stray memory there, unless the zeros are real.
            input, padding = F.pad(input, self._reversed_padding_repeated_twice), (0, 0)
        convolve = F.conv2d if is_half else conv2d
        return convolve(input, self.weight, self.bias, stride, padding, self.dilation, self.groups)

    def _overhangs(self, input: Tensor) -> bool:
        """Whether the kernel is taller or wider than the feature map."""
        sides = zip(input.shape[-2:], self.kernel_size, self.dilation, strict=True)
        return any(side <= (size - 1) * dilation for side, size, dilation in sides)


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """`F.conv2d` outside autocast, with a faster weight gradient where there is one."""
    if not _HAS_SLOW_WEIGHT_GRADIENTS or torch.compiler.is_compiling():
        return F.conv2d(*args, **kwargs)
    match args:
        case (Tensor() as images, Tensor() as kernel, _, (_, _), (int(), int()), (1, 1), 1) if (
            _gains(images, kernel)
        ):
            output: Tensor = _MatmulWeightGradient.apply(images, kernel, *args[2:5])
            return output
    return F.conv2d(*args, **kwargs)


def _gains(images: Tensor, kernel: Tensor) -> bool:
    is_learning = kernel.requires_grad and torch.is_grad_enabled()
    if not (is_learning and images.is_cpu and images.ndim == 4):
        return False
    fewest = _WIDE_LAYER // (2 if images.shape[2] * images.shape[3] >= _LARGE_MAP else 1)
    return len(kernel) >= fewest and kernel.shape[2] > 1 and images.numel() > 0


class _MatmulWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, kernel: Tensor, bias: Any, stride: Any, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(images, kernel)
        ctx.geometry = stride, padding
        return F.conv2d(images, kernel, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, kernel), (stride, padding) = ctx.saved_tensors, ctx.geometry
        to_images = None
        if ctx.needs_input_grad[0]:
            to_images, _, _ = torch.ops.aten.convolution_backward(
                gradient,
                images,
                kernel,
                None,
                stride,
                padding,
                (1, 1),
                False,
                (0, 0),
                1,
                (True, False, False),
            )
        channels, _, height, width = kernel.shape
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, *[padding[1]] * 2, *[padding[0]] * 2))
        # (N, rows, columns, height, width, inputs): a view, which is copied a piece at a time.
        patches = padded.unfold(1, height, stride[0]).unfold(2, width, stride[1]).movedim(3, 5)
        rows = max(1, _PATCH_VALUES_AT_ONCE // patches[0, 0].numel())
        samples = max(1, rows // patches.shape[1])
        pieces = (
            [piece for group in whole.split(samples) for piece in group.split(rows, dim=1)]
            for whole in (gradient.permute(0, 2, 3, 1), patches)
        )
        total = kernel.new_empty(channels, kernel[0].numel())
        for place, (outputs, inputs) in enumerate(zip(*pieces, strict=True)):
            total.addmm_(
                outputs.flatten(0, 2).T, inputs.reshape(-1, total.shape[1]), beta=min(place, 1)
            )
        to_kernel = total.view(channels, height, width, -1).permute(0, 3, 1, 2)
        to_bias = gradient.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None
        return to_images, to_kernel, to_bias, None, None
