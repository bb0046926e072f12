"""YOLOv3 as the engine sees it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.data.colour import to_network_input
from halfstep.engine.contract import Batch, Losses
from halfstep.errors import InputError
from halfstep.models.detector import Detector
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
    def fit_settings(
        cls, settings: Mapping[str, Any], box_sizes: Tensor, inherited: Mapping[str, Any]
    ) -> dict[str, Any]:
        if settings["anchors"] is not None:
            return {}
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

    def losses(self, batch: Batch) -> Losses:
        heads = self(to_network_input(batch["images"], batch["colour_maps"]))
        return yolo_loss(heads, batch["boxes"], batch["labels"])

    def scored_boxes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        heads = self(to_network_input(images))
        boxes, scores = zip(*(head.scored_boxes() for head in heads), strict=True)
        return torch.cat(boxes, dim=1), torch.cat(scores, dim=1)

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
