"""A convolution whose weight gradient is a matrix product, for CPUs where oneDNN's is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_PATCH_VALUES_AT_ONCE = 2**20
# On AVX2, oneDNN computes weight gradients at half the speed of a matrix product, or less.
_HAS_SLOW_WEIGHT_GRADIENTS = torch.backends.cpu.get_cpu_capability() == "AVX2"
_WIDE_LAYER, _LARGE_MAP = 128, 128 * 128  # in output channels, and in pixels
# On AVX-512 that holds only for a kernel that outgrows the cache, on a map too small to repay it.
_HUGE_KERNEL, _SMALL_MAP = 2**21, 16 * 16  # in weights, and in output pixels


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """Replaces `F.conv2d` on a CPU, using the matrix product wherever it is faster."""
    if torch.compiler.is_compiling():
        return F.conv2d(*args, **kwargs)
    match args:  # Only convolutions with numeric padding, no dilation and one group qualify.
        case (Tensor() as images, Tensor() as kernel, _, (a, b), (int(), int()), (1, 1), 1):
            if _matmul_is_faster(images, kernel, a * b):
                operands = args[:3]
                if torch.is_autocast_enabled("cpu"):  # It casts nothing for a custom backward.
                    half = torch.get_autocast_dtype("cpu")
                    operands = tuple(each if each is None else each.to(half) for each in operands)
                output: Tensor = _MatmulWeightGradient.apply(*operands, *args[3:5])
                return output
    return F.conv2d(*args, **kwargs)


def _matmul_is_faster(images: Tensor, kernel: Tensor, stride_area: int) -> bool:
    needs_gradient = kernel.requires_grad and torch.is_grad_enabled()
    if not (needs_gradient and images.is_cpu and images.ndim == 4):
        return False
    pixels = images.shape[2] * images.shape[3]
    if kernel.shape[2] == 1 or images.numel() == 0:
        return False
    if _HAS_SLOW_WEIGHT_GRADIENTS:
        return len(kernel) >= _WIDE_LAYER // (2 if pixels >= _LARGE_MAP else 1)
    return kernel.numel() >= _HUGE_KERNEL and pixels / stride_area < _SMALL_MAP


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
        grad_images = None
        if ctx.needs_input_grad[0]:
            plain = (1, 1), False, (0, 0), 1  # dilation, transposed, output padding, groups
            grad_images, _, _ = torch.ops.aten.convolution_backward(
                gradient, images, kernel, None, stride, padding, *plain, (True, False, False)
            )
        channels, _, height, width = kernel.shape
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, *[padding[1]] * 2, *[padding[0]] * 2))
        # A view of shape (N, rows, columns, height, width, inputs), copied one piece at a time.
        patches = padded.unfold(1, height, stride[0]).unfold(2, width, stride[1]).movedim(3, 5)
        # A total in half precision would be rounded after every piece, so it takes only one.
        at_once = _PATCH_VALUES_AT_ONCE if kernel.itemsize > 2 else patches.numel()
        rows = max(1, at_once // patches[0, 0].numel())
        samples = max(1, rows // patches.shape[1])
        pieces = (
            [piece for group in whole.split(samples) for piece in group.split(rows, dim=1)]
            for whole in (gradient.permute(0, 2, 3, 1), patches)
        )
        total = kernel.new_empty(channels, kernel[0].numel())
        for index, (outputs, inputs) in enumerate(zip(*pieces, strict=True)):
            beta = 1 if index else 0  # The first product overwrites the uninitialised total.
            total.addmm_(outputs.flatten(0, 2).T, inputs.reshape(-1, total.shape[1]), beta=beta)
        grad_kernel = total.view(channels, height, width, -1).permute(0, 3, 1, 2)
        grad_bias = gradient.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_images, grad_kernel, grad_bias, None, None
