"""Computing each layer's output shape from a list of layers, without building the network."""

from collections.abc import Sequence
from typing import NamedTuple

from halfstep.models.yolo.layers import (
    Architecture,
    AvgPool,
    Conv,
    FeatureMap,
    Head,
    Layer,
    MaxPool,
    Route,
    ScaleChannels,
    Shortcut,
    Upsample,
    inputs_of,
)

BOX_VALUES = ("x", "y", "width", "height", "objectness")


class Shape(NamedTuple):
    channels: int
    width: int
    height: int
    stride: float


class LayerError(ValueError):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number


def trace_shapes(architecture: Architecture) -> dict[int, Shape]:
    """Return each layer's output shape. The input image is entry -1."""
    layers, classes = architecture.layers, architecture.classes
    shapes = {-1: Shape(architecture.channels, *architecture.input_size, 1)}
    for number, layer in enumerate(layers):
        sources = inputs_of(number, layer)
        is_first = number == 0 or isinstance(layer, FeatureMap)
        if not all(source in shapes and (source >= 0 or is_first) for source in sources):
            raise LayerError(number, "reads a layer that does not come before it")
        following = layers[number + 1] if number + 1 < len(layers) else None
        anchors = len(following.anchors) if isinstance(following, Head) else 0
        head_width = anchors * (len(BOX_VALUES) + classes)
        try:
            shapes[number] = _output(layer, [shapes[source] for source in sources], head_width)
        except ValueError as cause:
            raise LayerError(number, str(cause)) from None
    return shapes


def backbone_length(layers: Sequence[Layer], shapes: dict[int, Shape]) -> int:
    """Count the backbone's layers: 75 for Darknet-53, and 13 for YOLOv3-tiny.

    The backbone ends with its last shortcut before the first head, or else with its widest layer.
    """
    before = range(next(n for n, layer in enumerate(layers) if isinstance(layer, Head)) - 1)
    coarsest = [n for n in before if shapes[n].stride == max(shapes[m].stride for m in before)]
    shortcuts = [n for n in coarsest if isinstance(layers[n], Shortcut)]
    if shortcuts:
        return shortcuts[-1] + 1
    convolutions = [n for n in coarsest if isinstance(layers[n], Conv)]
    return max(convolutions, key=lambda n: shapes[n].channels, default=-1) + 1


def _output(layer: Layer, inputs: list[Shape], head_width: int) -> Shape:
    channels, *sides, stride = inputs[0]
    if isinstance(layer, Shortcut | Route) and any(each[1:3] != inputs[0][1:3] for each in inputs):
        sizes = " and ".join(f"{each.width}×{each.height}" for each in inputs)
        raise ValueError(f"joins maps of different sizes, {sizes}")
    match layer:
        case Conv():
            filters = layer.filters or head_width
            if channels % layer.groups or filters % layer.groups:
                raise ValueError(
                    f"cannot split {channels} and {filters} channels into {layer.groups} groups"
                )
            growth = 2 * layer.padded_by - layer.size
            sides = [(side + growth) // layer.stride + 1 for side in sides]
            channels, stride = filters, stride * layer.stride
        case FeatureMap():
            channels, stride = layer.channels, layer.stride
            sides = [side // layer.stride for side in sides]
        case MaxPool():
            sides = [(side - 1) // layer.stride + 1 for side in sides]
            stride *= layer.stride
        case Upsample():
            sides, stride = [side * layer.stride for side in sides], stride / layer.stride
        case AvgPool():
            sides = [1, 1]
        case Route():
            if any(each.channels % layer.groups for each in inputs):
                raise ValueError(f"cannot split its inputs' channels into {layer.groups} groups")
            channels = sum(each.channels for each in inputs) // layer.groups
        case ScaleChannels():
            if inputs[0][:3] != (inputs[1].channels, 1, 1):
                raise ValueError(
                    f"needs one value for each of {inputs[1].channels} channels before it"
                )
            return inputs[1]
    if min(sides) < 1:
        raise ValueError("has an empty output, since the image is too small")
    return Shape(channels, int(sides[0]), int(sides[1]), stride)
