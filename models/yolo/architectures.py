"""The YOLOv3 networks as lists of layers, numbered as darknet numbers them."""

from collections.abc import Sequence

from halfstep.models.yolo.layers import (
    Architecture,
    Conv,
    FeatureMap,
    Head,
    Layer,
    MaxPool,
    Route,
    Shortcut,
    Upsample,
)

# The anchors of the published weights, fitted to COCO's boxes at 416 pixels.
_ANCHOR_SIDES = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
_TINY_ANCHOR_SIDES = (10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319)
# The published yolov3-tiny.weights were trained with these masks, though later cfgs end in 0, 1, 2.
PUBLISHED_TINY_MASKS = (3, 4, 5, 1, 2, 3)


def _on_coco(layers: list[Layer], sides: tuple[float, ...], size: int) -> Architecture:
    return Architecture(layers, list(zip(sides[::2], sides[1::2], strict=True)), 80, (size, size))


def _darknet53() -> list[Layer]:
    layers: list[Layer] = [Conv(32, 3)]
    for width, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        layers.append(Conv(width, 3, stride=2))
        layers += [Conv(width // 2, 1), Conv(width, 3), Shortcut((-3,))] * blocks
    return layers


def _squeeze_and_expand(width: int, times: int) -> list[Layer]:
    return [Conv(width, 1), Conv(2 * width, 3)] * times


def _head(*anchors: int) -> list[Layer]:
    return [Conv(None, 1, norm=False, activation="linear"), Head(anchors)]


def _merge_with(backbone_layer: int, width: int) -> list[Layer]:
    """Branch off before the previous head, upsample, and concatenate a finer backbone map."""
    return [Route((-4,)), Conv(width, 1), Upsample(), Route((-1, backbone_layer))]


def _pyramid_pooling(width: int) -> list[Layer]:
    return [
        *(MaxPool(5, 1), Route((-2,)), MaxPool(9, 1), Route((-4,)), MaxPool(13, 1)),
        *(Route((-1, -3, -5, -6)), Conv(width, 1)),
    ]


def _yolov3(*, pyramid_pooling: bool) -> Architecture:
    backbone = _darknet53()
    coarse = _squeeze_and_expand(512, 3)
    if pyramid_pooling:
        coarse[3:3] = _pyramid_pooling(512)
    layers = [
        *backbone,
        *coarse,
        *_head(6, 7, 8),
        *_merge_with(61, 256),
        *_squeeze_and_expand(256, 3),
        *_head(3, 4, 5),
        *_merge_with(36, 128),
        *_squeeze_and_expand(128, 3),
        *_head(0, 1, 2),
    ]
    return _on_coco(layers, _ANCHOR_SIDES, 608 if pyramid_pooling else 416)


def _yolov3_tiny() -> Architecture:
    backbone: list[Layer] = []
    for width in (16, 32, 64, 128, 256):
        backbone += [Conv(width, 3), MaxPool(2, 2)]
    backbone += [Conv(512, 3), MaxPool(2, 1), Conv(1024, 3)]
    layers = [
        *backbone,
        *_squeeze_and_expand(256, 1),
        *_head(3, 4, 5),
        *_merge_with(8, 128),
        Conv(256, 3),
        *_head(0, 1, 2),
    ]
    return _on_coco(layers, _TINY_ANCHOR_SIDES, 416)


ARCHITECTURES: dict[str, Architecture] = {
    "yolov3": _yolov3(pyramid_pooling=False),
    "yolov3_spp": _yolov3(pyramid_pooling=True),
    "yolov3_tiny": _yolov3_tiny(),
}


def neck_and_heads(name: str, channels: Sequence[int], strides: Sequence[int]) -> Architecture:
    """The named YOLO's neck and heads for another backbone's maps, sized to suit its channels."""
    plain = ARCHITECTURES[name]
    masks = [layer.anchors for layer in plain.layers if isinstance(layer, Head)]
    levels = range(len(channels))[-len(masks) :]
    layers: list[Layer] = [FeatureMap(at, channels[at], strides[at]) for at in levels]
    # Darknet-53's 1,024 channels get darknet's widths. A lighter backbone gets a lighter neck.
    width = 512 if channels[-1] >= 1024 else 32 * max(3, round(channels[-1] * 3 / 8 / 32))
    coarse = _squeeze_and_expand(width, 2)
    if name == "yolov3_spp":
        coarse[3:3] = _pyramid_pooling(width)
    layers += [*coarse, *_head(*masks[0])]
    for finer, mask in enumerate(masks[1:], start=1):
        layers += _merge_with(len(masks) - 1 - finer, width >> finer)
        layers += [*_squeeze_and_expand(width >> finer, 2), *_head(*mask)]
    return plain._replace(layers=layers)
