"""Workarounds for bugs and slow paths in oneDNN's channels-last convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from halfstep.engine.cpu.half import has_fast_kernels
from halfstep.engine.cpu.weight_gradients import conv2d
from halfstep.engine.mixins import mix_in

WIDEST_VECTOR = 16  # floats in an AVX-512 register


def adapt_convolutions(model: nn.Module) -> None:
    """Give the workarounds to every Conv2d, including subclasses with their own `forward`."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            mix_in(_AdaptedConv, module)


class _AdaptedConv(nn.Conv2d):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Workarounds():
            return super().forward(*args, **kwargs)


class _Workarounds(TorchFunctionMode):
    """Catches the convolution itself, since a subclass may first pad, or change the kernel."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (_convolve if func is F.conv2d else func)(*args, **(kwargs or {}))


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    _, channels, height, width = weight.shape
    stride, dilation = _pair(stride), _pair(dilation)
    padding = padding if padding == "same" else _pair(0 if padding == "valid" else padding)
    is_eager_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    is_same_3x3 = (height, width, padding, dilation) == (3, 3, (1, 1), (1, 1))
    if is_same_3x3 and input.shape[-2:] == (1, 1) and is_eager_training:
        # Eight of the nine taps would see only padding, as in a ResNet's last stage at 32 px.
        weight, height, width, stride, padding = weight[..., 1:2, 1:2], 1, 1, (1, 1), (0, 0)
    is_pointwise = (height, width) == (1, 1) and padding == (0, 0)
    if is_pointwise and stride != (1, 1) and channels < WIDEST_VECTOR:
        # oneDNN corrupts memory in a strided 1×1 convolution with so few input channels.
        input, stride = input[..., :: stride[0], :: stride[1]], (1, 1)
    if is_pointwise and stride == (1, 1) and is_eager_training:
        # On one thread torch keeps small batches of these from oneDNN, whose kernels are faster,
        # unless they are dilated. A 1×1 kernel is the same at any dilation. Evaluation is left
        # alone, so that a saved model's scores stay the same to the last digit.
        dilation = (2, 2) if torch.get_num_threads() == 1 else dilation
    is_half = torch.is_autocast_enabled("cpu")
    rows, columns = (height - 1) * dilation[0], (width - 1) * dilation[1]  # the kernel's reach
    if is_half and (input.shape[-2] <= rows or input.shape[-1] <= columns):
        # oneDNN's bf16 weight gradient then reads out of bounds, unless the input is padded.
        if padding != "same":
            rows, columns = 2 * padding[0], 2 * padding[1]
        margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        input, padding = F.pad(input, margins), (0, 0)
    is_emulated = is_half and not has_fast_kernels(torch.get_autocast_dtype("cpu"))
    convolve = F.conv2d if is_emulated else conv2d  # The emulation calls `conv2d` itself, in fp32.
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
