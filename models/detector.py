"""What all detectors share: turning scored boxes into detections in the original image."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from halfstep.engine.contract import Batch, Model

_CANDIDATES_PER_DETECTION = 30  # Bounds the work of NMS while a young model scores everything.


class Detections(NamedTuple):
    """The K detections of one image, best first, on the CPU."""

    boxes: Tensor  # (K, 4) in the original image's pixels
    scores: Tensor  # (K,)
    labels: Tensor  # (K,)


class Detector(Model):
    stride: ClassVar[int]  # The canvas's sides must be multiples of this.

    def __init__(self, classes: Sequence[str], nms_iou: float, max_detections: int) -> None:
        super().__init__()
        self.classes = list(classes)
        self.nms_iou = nms_iou
        self.max_detections = max_detections

    @classmethod
    def fit_settings(
        cls, settings: Mapping[str, Any], box_sizes: Tensor, inherited: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Values for the settings left to the data, given its (K, 2) box sizes on the canvas.

        `inherited` holds the settings of the run that supplies all the initial weights, if any.
        """
        return {}

    @abstractmethod
    def scored_boxes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, H, W, 3) uint8 → (N, P, 4) boxes on the canvas and (N, P, C) scores, in fp32."""

    def predict(self, batch: Batch, min_score: float) -> list[Detections]:
        boxes, scores = self.scored_boxes(batch["images"])
        # Boxes go back to the original's pixels first, so that NMS sees what is reported.
        start, end = (corner.repeat(1, 2)[:, None] for corner in batch["frames"].split(2, dim=1))
        boxes = (boxes.clamp(start, end) - start) / batch["scales"].repeat(1, 2)[:, None]
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(dim=-1, keepdim=True)
        scores = torch.where(has_area, scores, -1).nan_to_num(-1).flatten(1)

        candidates = min(_CANDIDATES_PER_DETECTION * self.max_detections, scores.shape[1])
        scores, places = scores.topk(candidates, dim=1)
        rows, labels = places // len(self.classes), places % len(self.classes)
        boxes = boxes.gather(1, rows[..., None].expand(-1, -1, 4))
        return [
            self._suppress(Detections(*image), min_score)
            for image in zip(boxes, scores, labels, strict=True)
        ]

    def _suppress(self, candidates: Detections, min_score: float) -> Detections:
        confident = candidates.scores >= min_score
        boxes, scores, labels = (column[confident] for column in candidates)
        kept = batched_nms(boxes, scores, labels, self.nms_iou)[: self.max_detections]
        return Detections(boxes[kept].cpu(), scores[kept].cpu(), labels[kept].cpu())
