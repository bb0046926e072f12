"""SSD on MobileNet v1, or on any other backbone."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.contract import Losses
from halfstep.models.backbones.factory import build_backbone
from halfstep.models.backbones.mobilenet import conv_norm_relu
from halfstep.models.backbones.norms import NORM_LAYERS, InputNormalisation, NormName, PerColour
from halfstep.models.backbones.resnet import Stem
from halfstep.models.boxes import decode_offsets
from halfstep.models.detector import DataProfile, Detector
from halfstep.models.ssd.anchors import (
    ANCHORS_PER_CELL,
    coverage,
    fit_sizes,
    level_shapes,
    place_anchors,
)
from halfstep.models.ssd.loss import OFFSET_WEIGHTS, SsdOutput, ssd_loss

_EXTRA_WIDTHS = (512, 512, 256, 256)
_BACKGROUND_PRIOR = 0.9
_TOLERATED_COVERAGE_LOSS = 0.1


class Ssd(Detector):
    shapes: Tensor
    _uses_weights_once = True

    def __init__(
        self,
        classes: Sequence[str],
        backbone: str,
        width: int,
        stem: Stem,
        norm: NormName,
        anchor_sizes: Sequence[float],
        nms_iou: float,
        max_detections: int,
        input_mean: PerColour = None,
        input_std: PerColour = None,
    ) -> None:
        super().__init__(classes, nms_iou, max_detections)
        network = build_backbone(backbone, width, stem, NORM_LAYERS[norm])
        self.standardise = InputNormalisation(network, input_mean, input_std)
        self.backbone = network
        widths = [*self.backbone.channels[-2:], *_EXTRA_WIDTHS]
        self.extras = nn.ModuleList(
            nn.Sequential(
                conv_norm_relu(inputs, outputs, 1, nn.BatchNorm2d),
                conv_norm_relu(outputs, outputs, 3, nn.BatchNorm2d, stride=2),
            )
            for inputs, outputs in pairwise(widths[1:])
        )
        odds = _BACKGROUND_PRIOR / (1 - _BACKGROUND_PRIOR) * len(classes)
        self.class_heads = _heads(widths, [math.log(odds)] + [0.0] * len(classes))
        self.box_heads = _heads(widths, [0.0] * 4)
        shapes = [
            shape for level in range(len(widths)) for shape in level_shapes(anchor_sizes, level)
        ]
        self.register_buffer("shapes", torch.tensor(shapes), persistent=False)

    @classmethod
    def fit_settings(cls, settings: Mapping[str, Any], data: DataProfile) -> dict[str, Any]:
        sizes = fit_sizes(data.box_sizes, data.image_size)
        # Heads loaded from another run were trained on its anchors, so keep those if they fit well.
        if inherited := data.inherited.get("anchor_sizes"):
            theirs = coverage(inherited, data.box_sizes, data.image_size)
            ours = coverage(sizes, data.box_sizes, data.image_size)
            sizes = inherited if theirs > ours - _TOLERATED_COVERAGE_LOSS else sizes
        return {"anchor_sizes": sizes}

    def forward(self, images: Tensor) -> SsdOutput:
        maps = self.backbone(self.standardise(images))[-2:]
        for stage in self.extras:
            maps.append(stage(maps[-1]))

        def read(heads: nn.ModuleList, values: int) -> Tensor:
            outputs = (head(level).float() for head, level in zip(heads, maps, strict=True))
            rows = [each.permute(0, 2, 3, 1).reshape(each.shape[0], -1, values) for each in outputs]
            return torch.cat(rows, dim=1)

        anchors = [
            place_anchors(shapes, level.shape[2:], images.shape[2:])
            for shapes, level in zip(self.shapes.split(ANCHORS_PER_CELL), maps, strict=True)
        ]
        logits, offsets = read(self.class_heads, 1 + len(self.classes)), read(self.box_heads, 4)
        return SsdOutput(logits, offsets, torch.cat(anchors))

    def compare(self, outputs: SsdOutput, boxes: Tensor, labels: Tensor) -> Losses:
        return ssd_loss(outputs, boxes, labels)

    def scored_boxes(self, outputs: SsdOutput) -> tuple[Tensor, Tensor]:
        boxes = decode_offsets(outputs.offsets, outputs.anchors, OFFSET_WEIGHTS)
        return boxes[:, :, None], outputs.logits.softmax(dim=-1)[..., 1:]

    def parts(self) -> dict[str, list[str]]:
        own = {"neck": ["extras"], "head": ["class_heads", "box_heads"]}
        return self.backbone.parts("backbone") | own

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        return {
            f"class_heads.{level}.{tensor}": [
                (at, name) for at in range(count) for name in (None, *classes)
            ]
            for level, count in enumerate(ANCHORS_PER_CELL)
            for tensor in ("weight", "bias")
        }


def _heads(widths: Sequence[int], biases: Sequence[float]) -> nn.ModuleList:
    """Build one convolution per level, whose initial output is near `biases` for every anchor."""
    heads = nn.ModuleList()
    for width, anchors in zip(widths, ANCHORS_PER_CELL, strict=True):
        head = nn.Conv2d(width, anchors * len(biases), 3, padding=1)
        nn.init.normal_(head.weight, std=0.001)
        head.bias = nn.Parameter(torch.tensor(biases).repeat(anchors))
        heads.append(head)
    return heads
