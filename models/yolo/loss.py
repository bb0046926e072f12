"""The YOLO losses. Padding is masked out, so shapes are static and nothing syncs the host.

Both take (N, M, 4) boxes and (N, M) labels. A crowded batch is the exception to the above: it goes
image by image, without the padding.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from halfstep.data.batches import NO_OBJECT
from halfstep.engine.contract import Losses
from halfstep.models.boxes import centres_and_sizes, complete_iou, iou, size_iou
from halfstep.models.crowded import in_chunks, is_crowded, max_over_chunks
from halfstep.models.yolo.anchors import MAX_SIDE_RATIO, side_ratios
from halfstep.models.yolo.head import CLASSES, OBJECTNESS, HeadOutput

_CIOU_BOX_WEIGHT = 2.0
_SCALE_THAT_REACHES_NEIGHBOURS = 2.0

# Maps a head, boxes, labels and (N, M, A) matches to [box, objectness, class, positive count].
HeadLoss = Callable[[HeadOutput, Tensor, Tensor, Tensor], list[Tensor]]


def ciou_loss(heads: Sequence[HeadOutput], boxes: Tensor, labels: Tensor) -> Losses:
    """Match a ground-truth box to all anchors of similar size, in its cell and the two nearest.

    Boxes are trained with CIoU. The objectness target is the IoU reached, so that scores rank boxes
    by how well they fit. The losses are averaged over the matched anchors.
    """
    ratios = side_ratios(centres_and_sizes(boxes)[1], torch.cat([head.anchors for head in heads]))
    # The best anchor always matches, so that every ground-truth box is trained on.
    matches = (ratios < MAX_SIDE_RATIO) | (ratios == ratios.amin(dim=-1, keepdim=True))
    return _over_heads(_ciou_head, heads, boxes, labels, matches)


def darknet_loss(heads: Sequence[HeadOutput], boxes: Tensor, labels: Tensor) -> Losses:
    """Match a ground-truth box to its best anchor, in its own cell. Averaged over images."""
    anchors = torch.cat([head.anchors for head in heads])
    overlaps = size_iou(centres_and_sizes(boxes)[1][..., None, :], anchors)
    matches = overlaps == overlaps.amax(dim=-1, keepdim=True)
    return Losses(_over_heads(_darknet_head, heads, boxes, labels, matches).sums, len(boxes))


def _over_heads(
    head_loss: HeadLoss, heads: Sequence[HeadOutput], boxes: Tensor, labels: Tensor, matches: Tensor
) -> Losses:
    matches = matches & (labels != NO_OBJECT)[..., None]
    per_head = matches.split([len(head.anchors) for head in heads], dim=-1)
    parts = [
        torch.stack(head_loss(*piece))
        for head, matched in zip(heads, per_head, strict=True)
        for piece in _pieces(head, boxes, labels, matched)
    ]
    *sums, positives = torch.stack(parts).sum(dim=0)
    return Losses(dict(zip(("box", "objectness", "class"), sums, strict=True)), positives.detach())


def _pieces(
    head: HeadOutput, boxes: Tensor, labels: Tensor, matched: Tensor
) -> Iterator[tuple[HeadOutput, Tensor, Tensor, Tensor]]:
    """Yield an ordinary batch whole, and a crowded one as batches of one image."""
    if not is_crowded(boxes):
        yield head, boxes, labels, matched
        return
    for image, logits in enumerate(head.logits.split(1)):
        is_kept = labels[image] != NO_OBJECT
        is_kept[0] = True  # An image with no objects still needs one slot.
        kept = None, image, is_kept
        yield head._replace(logits=logits), boxes[kept], labels[kept], matched[kept]


def _ciou_head(head: HeadOutput, boxes: Tensor, labels: Tensor, matched: Tensor) -> list[Tensor]:
    cells, exists = _cells_near(head, centres_and_sizes(boxes)[0] / head.cell_size)
    # From here on, each ground-truth box appears once for each of its cells.
    count = cells.shape[2]
    cells = cells.flatten(1, 2)
    targets = boxes[:, :, None].expand(-1, -1, count, -1).flatten(1, 2)[:, :, None]
    labels = labels[:, :, None].expand(-1, -1, count).flatten(1, 2)
    is_candidate = (exists[..., None] & matched[:, :, None]).flatten(1, 2)  # (N, K, A)
    indices, logits = head.at(cells)
    predicted = head.decode(logits, cells[:, :, None])

    # If boxes compete for one anchor, the box that its prediction overlaps most wins.
    objectness = head.logits[..., OBJECTNESS].flatten(1, 2)
    overlap = torch.where(is_candidate, iou(predicted.detach(), targets), -1)
    best_overlap = torch.zeros_like(objectness).scatter_reduce(1, indices, overlap, "amax")
    is_positive = (overlap == best_overlap.gather(1, indices)).float()
    return [
        _CIOU_BOX_WEIGHT * (is_positive * (1 - complete_iou(predicted, targets))).sum(),
        _cross_entropy(objectness, best_overlap).sum(),
        (is_positive * _class_loss(logits, labels)).sum(),
        is_positive.sum(),
    ]


def _darknet_head(head: HeadOutput, boxes: Tensor, labels: Tensor, matched: Tensor) -> list[Tensor]:
    centres, sizes = centres_and_sizes(boxes)
    centres = centres / head.cell_size
    cells = head.on_grid(centres.floor())
    indices, logits = head.at(cells)

    # If two boxes match the same anchor, the later one wins.
    objectness = head.logits[..., OBJECTNESS].flatten(1, 2)
    rank = matched * torch.arange(1, boxes.shape[1] + 1, device=boxes.device)[:, None].float()
    winner = torch.zeros_like(objectness).scatter_reduce(1, indices, rank, "amax")
    is_positive = (matched & (rank == winner.gather(1, indices))).float()
    # A prediction that overlaps any box well is not a negative. Padding is zeroed to have no area.
    overlaps = _best_overlaps(head.boxes().detach(), boxes * (labels != NO_OBJECT)[..., None])
    is_counted = (winner > 0) | (overlaps <= head.layer.ignore_iou)

    offsets = ((centres - cells - 0.5) / head.layer.scale_xy + 0.5).clamp(0, 1)[:, :, None]
    misfit = head.size_error(logits, sizes[:, :, None].clamp(min=1e-3))
    errors = _cross_entropy(logits[..., :2], offsets) + misfit.square() / 2
    in_cells = sizes / head.cell_size
    smallness = 2 - in_cells[..., :1] * in_cells[..., 1:] / objectness.shape[1]
    return [
        (is_positive * smallness * errors.sum(dim=-1)).sum(),
        (is_counted * _cross_entropy(objectness, (winner > 0).float())).sum(),
        (is_positive * _class_loss(logits, labels)).sum(),
        is_positive.sum(),
    ]


def _best_overlaps(predicted: Tensor, boxes: Tensor) -> Tensor:
    """Return the highest IoU of (N, cells, A, 4) predictions with any of (N, M, 4) boxes."""
    if not is_crowded(boxes):
        return iou(predicted[..., None, :], boxes[:, None, None]).amax(dim=-1)
    (image_boxes,) = boxes  # `_pieces` gives a crowded image alone.
    chunks = in_chunks(image_boxes, predicted[..., 0].numel())
    return max_over_chunks(iou(predicted, chunk[:, None, None]) for chunk in chunks)[0][None]


def _cells_near(head: HeadOutput, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, M, 1 or 3, 2) cells that can predict (N, M, 2) centres, and an on-grid mask."""
    cells = head.on_grid(centres.floor())[:, :, None]
    if head.layer.scale_xy >= _SCALE_THAT_REACHES_NEIGHBOURS:
        signs = torch.where(centres[:, :, None] - cells < 0.5, -1, 1)
        towards = signs * torch.eye(2, device=cells.device)
        cells = torch.cat([cells, cells + towards], dim=2)
    on_grid = head.on_grid(cells)
    return on_grid, (cells == on_grid).all(dim=-1)


def _class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the (N, K, A) class loss of (N, K, A, values) logits and (N, K) labels."""
    class_logits = logits[..., CLASSES]
    one_hot = labels[..., None, None] == torch.arange(class_logits.shape[-1], device=labels.device)
    return _cross_entropy(class_logits, one_hot.float()).sum(dim=-1)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
