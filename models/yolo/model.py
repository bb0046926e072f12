"""The YOLO detector: a darknet network with its anchors and its loss."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from halfstep.engine.contract import Losses
from halfstep.errors import InputError
from halfstep.models.backbones.base import Backbone
from halfstep.models.backbones.factory import build_backbone
from halfstep.models.backbones.norms import NORM_LAYERS, InputNormalisation, NormName, PerColour
from halfstep.models.backbones.resnet import Stem
from halfstep.models.detector import DataProfile, Detector
from halfstep.models.yolo.anchors import anchors_cover, fit_anchors
from halfstep.models.yolo.architectures import ARCHITECTURES, neck_and_heads
from halfstep.models.yolo.cfg import parse_cfg
from halfstep.models.yolo.darknet import Darknet
from halfstep.models.yolo.head import CLASSES, OBJECTNESS, HeadOutput
from halfstep.models.yolo.layers import Architecture, Head
from halfstep.models.yolo.loss import ciou_loss, darknet_loss
from halfstep.models.yolo.shapes import BOX_VALUES, trace_shapes
from halfstep.models.yolo.voting import vote

_OBJECTNESS_BIAS = -4.0  # Nearly every cell is background, so objectness starts low.
_LOSSES = {"ciou": ciou_loss, "darknet": darknet_loss}
_DEFAULT_SCALE_XY = 2.0  # lets a cell predict centres up to half a cell outside itself


def architecture_of(name: str, cfg_text: str | None) -> Architecture:
    return ARCHITECTURES[name] if cfg_text is None else parse_cfg(cfg_text, "model.cfg")


class Yolo(Detector):
    anchors: Tensor
    _uses_weights_once = True

    def __init__(
        self,
        name: str,
        classes: Sequence[str],
        anchors: Sequence[Sequence[float]],
        nms_iou: float,
        max_detections: int,
        scale_xy: float | None = _DEFAULT_SCALE_XY,
        loss: Literal["ciou", "darknet"] = "ciou",
        cfg_text: str | None = None,
        backbone: str | None = None,
        width: int = 64,
        stem: Stem = "standard",
        norm: NormName = "live",
        input_mean: PerColour = None,
        input_std: PerColour = None,
        box_voting: bool | None = False,
    ) -> None:
        """With `scale_xy=None`, each head keeps the value that its architecture gives it.

        A `backbone` replaces darknet's, and `layers` then holds only the neck and the heads.
        """
        super().__init__(classes, nms_iou, max_detections)
        plain = architecture_of(name, cfg_text)
        self.backbone: Backbone | None = None
        if backbone:
            self.backbone = build_backbone(backbone, width, stem, NORM_LAYERS[norm])
            self.standardise = InputNormalisation(self.backbone, input_mean, input_std)
            plain = neck_and_heads(name, self.backbone.channels, self.backbone.strides)
        if len(anchors) != len(plain.anchors):
            raise InputError(
                f"model.anchors: {name} needs {len(plain.anchors)} pairs of width and height, not "
                f"{len(anchors)}. Leave the key out for the default."
            )
        layers = [
            replace(layer, scale_xy=scale_xy) if scale_xy and isinstance(layer, Head) else layer
            for layer in plain.layers
        ]
        pairs = [(width, height) for width, height in anchors]
        self.architecture = plain._replace(layers=layers, anchors=pairs, classes=len(classes))
        self.loss, self.box_voting = loss, box_voting
        self.layers = Darknet(self.architecture, len(classes))
        self.register_buffer("anchors", torch.tensor(pairs, dtype=torch.float32), persistent=False)
        for number, head in self.layers.heads.items():
            flat_bias = self.layers.get_parameter(f"{number - 1}.conv.bias").data
            bias = flat_bias.zero_().view(len(head.anchors), -1)
            bias[:, OBJECTNESS] = _OBJECTNESS_BIAS
            bias[:, CLASSES] = -math.log(len(classes))

    @classmethod
    def stride_for(cls, settings: Mapping[str, Any]) -> int:
        architecture = architecture_of(settings["name"], settings.get("cfg_text"))
        return math.ceil(max(shape.stride for shape in trace_shapes(architecture).values()))

    @classmethod
    def fit_settings(cls, settings: Mapping[str, Any], data: DataProfile) -> dict[str, Any]:
        architecture = architecture_of(settings["name"], settings.get("cfg_text"))
        if settings["name"] == "darknet" and settings["anchors"] != "fit":
            return {"anchors": architecture.anchors}
        # Loaded heads were trained on their own anchors, so keep those if they cover the data.
        anchors = data.inherited.get("anchors") if settings["anchors"] != "fit" else None
        if not anchors or not anchors_cover(data.box_sizes, torch.tensor(anchors)):
            fitted = fit_anchors(data.box_sizes, len(architecture.anchors))
            anchors = fitted.double().round(decimals=1).tolist()
        ours = None if settings["name"] == "darknet" else _DEFAULT_SCALE_XY
        scale_xy, is_on_backbone = (
            data.inherited.get("scale_xy") or ours,
            bool(settings.get("backbone")),
        )
        return {"anchors": anchors, "scale_xy": scale_xy, "box_voting": is_on_backbone}

    def forward(self, images: Tensor) -> list[HeadOutput]:
        """Map (N, 3, H, W) images in 0..1 to the heads' outputs, which are always fp32."""
        inputs = images if self.backbone is None else self.backbone(self.standardise(images))
        heads = []
        for output, head in zip(self.layers(inputs), self.layers.heads.values(), strict=True):
            logits = output.float().permute(0, 2, 3, 1).unflatten(-1, (len(head.anchors), -1))
            anchors = torch.stack([self.anchors[anchor] for anchor in head.anchors])
            # The cell size is created on the device, since copying a number there would sync.
            sides = [
                anchors.new_full((), images.shape[axis] / output.shape[axis]) for axis in (3, 2)
            ]
            heads.append(HeadOutput(logits, anchors, torch.stack(sides), head))
        return heads

    def compare(self, outputs: list[HeadOutput], boxes: Tensor, labels: Tensor) -> Losses:
        return _LOSSES[self.loss](outputs, boxes, labels)

    def scored_boxes(self, outputs: list[HeadOutput]) -> tuple[Tensor, Tensor]:
        boxes = torch.cat([head.boxes().flatten(1, 2) for head in outputs], dim=1)
        scores = torch.cat([head.scores().flatten(1, 2) for head in outputs], dim=1)
        if self.box_voting:
            boxes, scores = vote(boxes, scores)
        return boxes[:, :, None], scores

    def parts(self) -> dict[str, list[str]]:
        """Return one backbone stage per resolution, the neck, and the heads' last convolutions."""
        parts = {} if self.backbone is None else self.backbone.parts("backbone")
        backbone_length = 0 if parts else self.layers.backbone_length
        head = []
        for number, module in enumerate(self.layers):
            if number + 1 in self.layers.heads:
                head.append(f"layers.{number}")
            elif list(module.parameters()):
                stage = f"backbone.stride{self.layers.shapes[number].stride:g}"
                part = stage if number < backbone_length else "neck"
                parts.setdefault(part, []).append(f"layers.{number}")
        return parts | {"head": head}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        values = [*BOX_VALUES, *(("class", name) for name in classes)]
        return {
            f"layers.{number - 1}.conv.{tensor}": [
                (at, value) for at in head.anchors for value in values
            ]
            for number, head in self.layers.heads.items()
            for tensor in ("weight", "bias")
        }
