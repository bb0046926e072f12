"""The first stage: torchvision's region proposal network, with fp32 boxes and summed losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import (
    RegionProposalNetwork,
    RPNHead,
    concat_box_prediction_layers,
)

from halfstep.models.boxes import decode_offsets, encode_offsets
from halfstep.models.faster_rcnn.matching import match_boxes

BOX_LOSS_BETA = 1 / 9
_ASPECTS = (0.5, 1.0, 2.0)
_OFFSET_WEIGHTS = (1.0, 1.0)
_MIN_BEFORE_NMS = 1000  # per pyramid level


class AnchorScores(NamedTuple):
    anchors: Tensor  # (A, 4)
    per_level: list[int]
    objectness: Tensor  # (N, A), fp32
    offsets: Tensor  # (N, A, 4), fp32


class ProposalNetwork(RegionProposalNetwork):  # type: ignore[misc]
    def __init__(
        self,
        channels: int,
        anchor_sizes: Sequence[float],
        sampled_anchors: int,
        proposals: dict[str, int],
    ) -> None:
        """`proposals` is the number kept after NMS, under the keys "training" and "testing"."""
        sizes = tuple((size,) for size in anchor_sizes)
        before_nms = {mode: max(count, _MIN_BEFORE_NMS) for mode, count in proposals.items()}
        super().__init__(
            AnchorGenerator(sizes, (_ASPECTS,) * len(sizes)),
            RPNHead(channels, len(_ASPECTS)),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=sampled_anchors,
            positive_fraction=0.5,
            pre_nms_top_n=before_nms,
            post_nms_top_n=proposals,
            nms_thresh=0.7,
        )

    def forward(self, images: Tensor, levels: list[Tensor]) -> AnchorScores:
        objectness, offsets = ([each.float() for each in outputs] for outputs in self.head(levels))
        # The generator copies the dtype of the maps that it gets, so give it fp32 ones.
        (anchors,) = self.anchor_generator(ImageList(images, [images.shape[2:]]), objectness)
        per_level = [level[0].numel() for level in objectness]
        scores, offsets_flat = concat_box_prediction_layers(objectness, offsets)
        scores, offsets_flat = scores.view(len(images), -1), offsets_flat.view(len(images), -1, 4)
        return AnchorScores(anchors, per_level, scores, offsets_flat)

    @torch.no_grad()
    def propose(self, scores: AnchorScores, canvas: tuple[int, int]) -> list[Tensor]:
        """Return each image's (R, 4) proposals. The size filter also drops non-finite ones."""
        boxes = decode_offsets(scores.offsets, scores.anchors, _OFFSET_WEIGHTS)
        proposals, _ = self.filter_proposals(
            boxes, scores.objectness, [canvas] * len(boxes), scores.per_level
        )
        return list(proposals)

    def loss_sums(self, scores: AnchorScores, gt_boxes: list[Tensor]) -> dict[str, Tensor]:
        """Sum the losses over images, dividing by the anchors requested rather than those found."""
        labels, matched = zip(*(self._assign(scores.anchors, b) for b in gt_boxes), strict=True)
        is_positive, is_negative = (torch.stack(mask).bool() for mask in self.fg_bg_sampler(labels))
        is_sampled = is_positive | is_negative
        offsets = encode_offsets(torch.stack(matched), scores.anchors, _OFFSET_WEIGHTS)
        objectness = F.binary_cross_entropy_with_logits(
            scores.objectness[is_sampled], is_positive[is_sampled].float(), reduction="sum"
        )
        box = F.smooth_l1_loss(
            scores.offsets[is_positive], offsets[is_positive], beta=BOX_LOSS_BETA, reduction="sum"
        )
        requested = self.fg_bg_sampler.batch_size_per_image
        return {"proposal_objectness": objectness / requested, "proposal_box": box / requested}

    def _assign(self, anchors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each anchor's label (1 object, 0 background, -1 neither) and its (A, 4) box."""
        overlap, box, is_best = match_boxes(boxes, anchors)
        is_object = is_best | (overlap >= self.proposal_matcher.high_threshold)
        is_unsure = overlap >= self.proposal_matcher.low_threshold
        return torch.where(is_object, 1, -is_unsure.long()), boxes[box] if len(boxes) else anchors
