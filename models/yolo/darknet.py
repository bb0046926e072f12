"""Building and running a network from its list of darknet layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.models.yolo.architectures import (
    Conv,
    Head,
    HeadConv,
    Layer,
    MaxPool,
    Route,
    Shortcut,
    Upsample,
)

_LEAKY_SLOPE = 0.1


class ConvBlock(nn.Module):
    def __init__(self, channels: int, layer: Conv) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            channels, layer.filters, layer.size, layer.stride, layer.size // 2, bias=False
        )
        self.norm = nn.BatchNorm2d(layer.filters)

    def forward(self, features: Tensor) -> Tensor:
        return F.leaky_relu(self.norm(self.conv(features)), _LEAKY_SLOPE, inplace=True)


class HeadBlock(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.conv(features)
        return logits


class DarknetMaxPool(nn.Module):
    """Pads by size - 1 in all, the smaller half first."""

    def __init__(self, layer: MaxPool) -> None:
        super().__init__()
        self.size, self.stride = layer.size, layer.stride

    def forward(self, features: Tensor) -> Tensor:
        before, after = (self.size - 1) // 2, self.size // 2
        if before != after and self.stride == 1:
            padded = F.pad(features, (before, after, before, after), value=-math.inf)
            return F.max_pool2d(padded, self.size, 1)
        # With a stride, ceil_mode supplies the odd row and column without a padded copy.
        return F.max_pool2d(features, self.size, self.stride, before, ceil_mode=before != after)


class Sum(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Join(nn.Module):
    def forward(self, *features: Tensor) -> Tensor:
        return torch.cat(features, dim=1) if len(features) > 1 else features[0]


class Darknet(nn.ModuleList):
    """Module N is darknet's layer N."""

    def __init__(self, layers: Sequence[Layer], values_per_anchor: int) -> None:
        super().__init__()
        self.inputs = [_inputs(number, layer) for number, layer in enumerate(layers)]
        self.heads = {n: layer.anchors for n, layer in enumerate(layers) if isinstance(layer, Head)}
        channels, strides = {-1: 3}, {-1: 1}
        for number, (layer, inputs) in enumerate(zip(layers, self.inputs, strict=True)):
            width, stride = channels[inputs[0]], strides[inputs[0]]
            module: nn.Module
            match layer:
                case Conv():
                    module = ConvBlock(width, layer)
                    width, stride = layer.filters, stride * layer.stride
                case HeadConv():
                    module = HeadBlock(width, len(self.heads[number + 1]) * values_per_anchor)
                    width = module.conv.out_channels
                case Head():
                    module = nn.Identity()
                case Shortcut():
                    module = Sum()
                    # Each residual block starts as the identity, which makes deep nets learn soon.
                    nn.init.zeros_(self.get_parameter(f"{number - 1}.norm.weight"))
                case Route():
                    module, width = Join(), sum(channels[source] for source in inputs)
                case MaxPool():
                    module, stride = DarknetMaxPool(layer), stride * layer.stride
                case Upsample():
                    module, stride = nn.Upsample(scale_factor=layer.stride), stride // layer.stride
            self.append(module)
            channels[number], strides[number] = width, stride
        self.strides = [strides[number] for number in range(len(layers))]
        self._last_reader = {
            source: number for number, inputs in enumerate(self.inputs) for source in inputs
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, 3, H, W) in 0..1 → each head's (N, anchors × (5 + classes), rows, columns)."""
        outputs = {-1: images}
        for number, module in enumerate(self):
            outputs[number] = module(*[outputs[source] for source in self.inputs[number]])
            for source in self.inputs[number]:
                if self._last_reader[source] == number:
                    del outputs[source]
        return [outputs[number] for number in self.heads]


def _inputs(number: int, layer: Layer) -> list[int]:
    """The layers that this one reads; -1 is the image."""
    match layer:
        case Shortcut():
            sources: tuple[int, ...] = (-1, layer.source)
        case Route():
            sources = layer.sources
        case _:
            sources = (-1,)
    return [number + source if source < 0 else source for source in sources]
