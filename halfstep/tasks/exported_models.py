"""Stand-ins for a model whose network is in an ONNX file, so that its task can use it as ever."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.engine.contract import Batch, Losses, Model
from halfstep.models.classifier.base import ImageClassifier
from halfstep.models.detector import Detector


class ExportedDetector(Detector):
    """`network` maps (N, H, W, 3) uint8 images to the file's outputs, by name."""

    def __init__(self, network: nn.Module, classes: Sequence[str], **limits: Any) -> None:
        super().__init__(classes, **limits)
        self.network = network

    def look(self, batch: Batch) -> Any:
        return self.network(batch["images"])

    def compare(self, outputs: Any, boxes: Tensor, labels: Tensor) -> Losses:
        return Losses({}, 0)  # The file gives no logits.

    def scored_boxes(self, outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        boxes, scores = outputs["boxes"], outputs["scores"]
        if "labels" not in outputs:
            return boxes, scores
        is_label = F.one_hot(outputs["labels"] + 1, len(self.classes) + 1)[..., 1:].bool()
        return boxes[:, :, None], torch.where(is_label, scores[..., None], -1)


class ExportedClassifier(ImageClassifier):
    def __init__(self, network: nn.Module, classes: Sequence[str], label_smoothing: float) -> None:
        super().__init__(classes, label_smoothing)
        self.network = network

    def logits(self, images: Tensor) -> Tensor:
        scores: Tensor = self.network(images)["scores"]
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()


class ExportedEncoder(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, nn.Identity()

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images)["features"]
        return features


class ExportedMoco(Model):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.query = ExportedEncoder(network)

    def losses(self, batch: Batch) -> Losses:
        raise NotImplementedError("An ONNX file cannot be trained.")
