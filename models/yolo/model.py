"""YOLOv3 as the engine sees it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.engine.contract import Losses
from halfstep.errors import InputError
from halfstep.models.detector import DataProfile, Detector
from halfstep.models.yolo.anchors import anchors_cover, fit_anchors
from halfstep.models.yolo.architectures import ARCHITECTURES, ArchitectureName
from halfstep.models.yolo.darknet import Darknet
from halfstep.models.yolo.head import BOX_VALUES, CLASSES, OBJECTNESS, HeadOutput
from halfstep.models.yolo.loss import yolo_loss

_OBJECTNESS_BIAS = -4.0  # Nearly every cell is background, so start by saying so.


class Yolo(Detector):
    stride = 32
    anchors: Tensor

    def __init__(
        self,
        name: ArchitectureName,
        classes: Sequence[str],
        anchors: Sequence[Sequence[float]],
        nms_iou: float,
        max_detections: int,
    ) -> None:
        super().__init__(classes, nms_iou, max_detections)
        architecture = ARCHITECTURES[name]
        if len(anchors) != architecture.anchor_count:
            raise InputError(
                f"model.anchors: {name} needs {architecture.anchor_count} pairs of width and "
                f"height, not {len(anchors)}. Leave the key out to fit them to the data."
            )
        self.backbone_layers = architecture.backbone_layers
        self.layers = Darknet(architecture.layers, len(BOX_VALUES) + len(classes))
        self.register_buffer(
            "anchors", torch.tensor(anchors, dtype=torch.float32), persistent=False
        )
        for number, mask in self.layers.heads.items():
            bias = self.layers.get_parameter(f"{number - 1}.conv.bias").data.view(len(mask), -1)
            bias.zero_()
            bias[:, OBJECTNESS] = _OBJECTNESS_BIAS
            bias[:, CLASSES] = -math.log(len(classes))

    @classmethod
    def fit_settings(cls, settings: Mapping[str, Any], data: DataProfile) -> dict[str, Any]:
        box_sizes, inherited = data.box_sizes, data.inherited
        # Heads loaded from another run were trained on its anchors, so keep those if they serve.
        if inherited and anchors_cover(box_sizes, torch.tensor(inherited["anchors"])):
            return {"anchors": inherited["anchors"]}
        anchors = fit_anchors(box_sizes, ARCHITECTURES[settings["name"]].anchor_count)
        return {"anchors": anchors.double().round(decimals=1).tolist()}

    def forward(self, images: Tensor) -> list[HeadOutput]:
        """(N, 3, H, W) in 0..1 → the heads' outputs, in fp32 whatever the precision."""
        return [
            HeadOutput(
                output.float().permute(0, 2, 3, 1).unflatten(-1, (len(mask), -1)),
                torch.stack([self.anchors[anchor] for anchor in mask]),
                self.layers.strides[number],
            )
            for output, (number, mask) in zip(
                self.layers(images), self.layers.heads.items(), strict=True
            )
        ]

    def compare(self, outputs: list[HeadOutput], boxes: Tensor, labels: Tensor) -> Losses:
        return yolo_loss(outputs, boxes, labels)

    def scored_boxes(self, outputs: list[HeadOutput]) -> tuple[Tensor, Tensor]:
        boxes, scores = zip(*(head.scored_boxes() for head in outputs), strict=True)
        return torch.cat(boxes, dim=1)[:, :, None], torch.cat(scores, dim=1)

    def parts(self) -> dict[str, list[str]]:
        """The backbone's stages, one a resolution; the neck; and the heads' last convolutions."""
        parts: dict[str, list[str]] = {}
        head = []
        for number, module in enumerate(self.layers):
            if number + 1 in self.layers.heads:
                head.append(f"layers.{number}")
            elif list(module.parameters()):
                stage = f"backbone.stride{self.layers.strides[number]}"
                part = stage if number < self.backbone_layers else "neck"
                parts.setdefault(part, []).append(f"layers.{number}")
        return parts | {"head": head}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        values = [*BOX_VALUES, *(("class", name) for name in classes)]
        return {
            f"layers.{number - 1}.conv.{tensor}": [(at, value) for at in mask for value in values]
            for number, mask in self.layers.heads.items()
            for tensor in ("weight", "bias")
        }
