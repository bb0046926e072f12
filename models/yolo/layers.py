"""Darknet's kinds of layer. A negative source counts back from the layer that names it."""

from dataclasses import dataclass
from typing import NamedTuple

Anchors = list[tuple[float, float]]


@dataclass(frozen=True)
class Conv:
    filters: int | None  # None before a Head, whose anchors and classes decide
    size: int
    stride: int = 1
    norm: bool = True
    activation: str = "leaky"
    groups: int = 1
    padding: int | None = None  # None is size // 2

    @property
    def padded_by(self) -> int:
        return self.size // 2 if self.padding is None else self.padding


@dataclass(frozen=True)
class Head:
    """Darknet's [yolo]: marks an output, and the anchors that it predicts from."""

    anchors: tuple[int, ...]
    scale_xy: float = 1.0
    ignore_iou: float = 0.7


@dataclass(frozen=True)
class Shortcut:
    """Adds earlier outputs to the last, over the channels that both have."""

    sources: tuple[int, ...]
    activation: str = "linear"


@dataclass(frozen=True)
class Route:
    """Joins earlier outputs along the channels, taking one of `groups` slices of each."""

    sources: tuple[int, ...]
    groups: int = 1
    group: int = 0


@dataclass(frozen=True)
class ScaleChannels:
    """Multiplies an earlier output by the last, which holds one value a channel."""

    source: int


@dataclass(frozen=True)
class MaxPool:
    size: int
    stride: int


@dataclass(frozen=True)
class AvgPool:
    """Over the whole map."""


@dataclass(frozen=True)
class Upsample:
    stride: int = 2


@dataclass(frozen=True)
class Dropout:
    probability: float


Layer = Conv | Head | Shortcut | Route | ScaleChannels | MaxPool | AvgPool | Upsample | Dropout


class Architecture(NamedTuple):
    layers: list[Layer]
    # What darknet's own weights for these layers were trained with:
    anchors: Anchors
    classes: int
    input_size: tuple[int, int]  # width, height


def inputs_of(number: int, layer: Layer) -> list[int]:
    """The layers that this one reads; -1 is the image."""
    match layer:
        case Shortcut():
            sources = (-1, *layer.sources)
        case ScaleChannels():
            sources = (-1, layer.source)
        case Route():
            sources = layer.sources
        case _:
            sources = (-1,)
    return [number + source if source < 0 else source for source in sources]
