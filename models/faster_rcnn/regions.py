"""The second stage: torchvision's box head, with fp32 RoI coordinates and summed losses."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import MultiScaleRoIAlign

from halfstep.models.boxes import decode_offsets
from halfstep.models.faster_rcnn.deterministic_pooling import pool_deterministically
from halfstep.models.faster_rcnn.matching import match_boxes
from halfstep.models.faster_rcnn.proposals import BOX_LOSS_BETA

_POOLED_SIDE = 7
_SAMPLING_RATIO = 2
_HIDDEN_WIDTH = 1024
_OFFSET_WEIGHTS = (10.0, 5.0)


class RegionHead(RoIHeads):  # type: ignore[misc]
    def __init__(
        self, channels: int, classes: int, sampled_rois: int, canonical_size: float
    ) -> None:
        """An RoI of `canonical_size` pixels is pooled from the level of stride 16."""
        super().__init__(
            None,
            TwoMLPHead(channels * _POOLED_SIDE**2, _HIDDEN_WIDTH),
            FastRCNNPredictor(_HIDDEN_WIDTH, 1 + classes),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=sampled_rois,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=None,  # Detections are filtered by the code that all detectors share.
            nms_thresh=None,
            detections_per_img=None,
        )
        self._canonical_size = canonical_size
        torch.nn.init.normal_(self.box_predictor.bbox_pred.weight, std=0.001)
        torch.nn.init.zeros_(self.box_predictor.bbox_pred.bias)

    def forward(
        self, levels: list[Tensor], rois: list[Tensor], canvas: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Return fp32 (R, 1 + classes) logits and (R, 1 + classes, 4) offsets for all R RoIs."""
        # RoIAlign needs one dtype. Boxes must stay fp32, so the features are cast up to fp32.
        pooled = self._pool([level.float() for level in levels], rois, canvas)
        logits, offsets = self.box_predictor(self.box_head(pooled))
        return logits.float(), offsets.float().unflatten(1, (-1, 4))

    def _pool(self, levels: list[Tensor], rois: list[Tensor], canvas: tuple[int, int]) -> Tensor:
        if levels[0].is_cuda and torch.are_deterministic_algorithms_enabled():
            return pool_deterministically(
                levels, rois, canvas, _POOLED_SIDE, _SAMPLING_RATIO, self._canonical_size
            )
        features = {str(index): level for index, level in enumerate(levels)}
        # Built on every call, since it caches the scales of the first input size that it sees.
        pool = MultiScaleRoIAlign(
            list(features), _POOLED_SIDE, _SAMPLING_RATIO, canonical_scale=self._canonical_size
        )
        pooled: Tensor = pool(features, rois, [canvas])
        return pooled

    def scored_boxes(
        self, levels: list[Tensor], proposals: list[Tensor], canvas: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        logits, offsets = self(levels, proposals, canvas)
        boxes = decode_offsets(offsets[:, 1:], torch.cat(proposals)[:, None], _OFFSET_WEIGHTS)
        scores = logits.softmax(dim=1)[:, 1:]
        if len(proposals) == 1:  # A single image needs no padding, which lets it export to ONNX.
            return boxes[None], scores[None]
        counts = [len(each) for each in proposals]
        # Padded boxes have no area, so they never become detections.
        padded_boxes, padded_scores = (
            pad_sequence(list(rows.split(counts)), batch_first=True) for rows in (boxes, scores)
        )
        return padded_boxes, padded_scores

    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each proposal's box index and label, as torchvision would with more memory."""
        indices, labels = [], []
        for rois, boxes, box_labels in zip(proposals, gt_boxes, gt_labels, strict=True):
            overlap, box, _ = match_boxes(boxes, rois)
            is_object = overlap >= self.proposal_matcher.high_threshold
            indices.append(box * is_object)
            labels.append(box_labels[box] * is_object if len(boxes) else torch.zeros_like(box))
        return indices, labels

    def loss_sums(
        self,
        levels: list[Tensor],
        proposals: list[Tensor],
        canvas: tuple[int, int],
        targets: list[dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        """Sum the losses over images, dividing by the RoIs requested rather than those found."""
        rois, _, labels_by_image, box_targets = self.select_training_samples(proposals, targets)
        logits, offsets = self(levels, rois, canvas)
        labels = torch.cat(labels_by_image)
        (positives,) = torch.where(labels > 0)
        box = F.smooth_l1_loss(
            offsets[positives, labels[positives]],
            torch.cat(box_targets)[positives],
            beta=BOX_LOSS_BETA,
            reduction="sum",
        )
        requested = self.fg_bg_sampler.batch_size_per_image
        class_loss = F.cross_entropy(logits, labels, reduction="sum")
        return {"class": class_loss / requested, "box": box / requested}
