"""Darknet's layer types. A negative source is relative to the layer that names it."""

from dataclasses import dataclass
from typing import NamedTuple

Anchors = list[tuple[float, float]]


@dataclass(frozen=True)
class Conv:
    filters: int | None  # None before a Head, where the anchors and classes determine it
    size: int
    stride: int = 1
    norm: bool = True
    activation: str = "leaky"
    groups: int = 1
    padding: int | None = None  # None means size // 2

    @property
    def padded_by(self) -> int:
        return self.size // 2 if self.padding is None else self.padding


@dataclass(frozen=True)
class Head:
    """Darknet's [yolo] layer: it marks an output, and holds the indices of its anchors."""

    anchors: tuple[int, ...]
    scale_xy: float = 1.0
    ignore_iou: float = 0.7
    new_coords: bool = False  # A box's size is its anchor's times (2 sigmoid(t))², not exp(t).


@dataclass(frozen=True)
class Shortcut:
    """Adds earlier outputs to the previous layer's, over the channels that both have."""

    sources: tuple[int, ...]
    activation: str = "linear"


@dataclass(frozen=True)
class Route:
    """Concatenates earlier outputs' channels, taking slice `group` of `groups` from each."""

    sources: tuple[int, ...]
    groups: int = 1
    group: int = 0


@dataclass(frozen=True)
class ScaleChannels:
    """Multiplies an earlier output by the previous layer's, which has one value per channel."""

    source: int


@dataclass(frozen=True)
class MaxPool:
    size: int
    stride: int


@dataclass(frozen=True)
class AvgPool:
    """Global average pooling."""


@dataclass(frozen=True)
class Upsample:
    stride: int = 2


@dataclass(frozen=True)
class Dropout:
    probability: float


@dataclass(frozen=True)
class FeatureMap:
    """Not darknet's: one of a separate backbone's maps, where a list of those is the input."""

    level: int
    channels: int
    stride: int


Layer = (
    Conv | Head | Shortcut | Route | ScaleChannels | MaxPool | AvgPool | Upsample | Dropout
) | FeatureMap


class Architecture(NamedTuple):
    layers: list[Layer]
    # The remaining fields are what darknet's weights for these layers were trained with.
    anchors: Anchors
    classes: int
    input_size: tuple[int, int]  # width, height
    channels: int = 3  # of the input: 3 for RGB, 1 for grey


def inputs_of(number: int, layer: Layer) -> list[int]:
    """Return the numbers of the layers that this one reads. The input image is -1."""
    match layer:
        case FeatureMap():
            return [-1]
        case Shortcut():
            sources = (-1, *layer.sources)
        case ScaleChannels():
            sources = (-1, layer.source)
        case Route():
            sources = layer.sources
        case _:
            sources = (-1,)
    return [number + source if source < 0 else source for source in sources]
