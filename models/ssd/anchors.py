"""SSD's anchors. Each of six levels derives its shapes from its own size and the next one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.models.boxes import from_centres, iou

ASPECTS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))  # Each is also used inverted.
ANCHORS_PER_CELL = tuple(2 + 2 * len(aspects) for aspects in ASPECTS)
_STRIDES = (16, 32, 64, 128, 256, 512)
_SIZES_AT_512 = (51.2, 102.4, 189.4, 276.4, 363.52, 450.6, 492.0)
_MAX_BOXES = 2_000
_SEARCH_FACTORS = (1.5, 1.25, 1.1, 1.05)
_MIN_GAIN = 0.005  # in mean log IoU, so that a size that no box needs is left unchanged


def level_shapes(sizes: Sequence[float], level: int) -> list[tuple[float, float]]:
    size, between = sizes[level], math.sqrt(sizes[level] * sizes[level + 1])
    shapes = [(size, size), (between, between)]
    for stretch in map(math.sqrt, ASPECTS[level]):
        shapes += [(size * stretch, size / stretch), (size / stretch, size * stretch)]
    return shapes


def place_anchors(shapes: Tensor, grid: Sequence[int], canvas: Sequence[int]) -> Tensor:
    """Tile (A, 2) shapes on a (rows, columns) grid over the canvas, as (cells × A, 4) boxes."""
    rows, columns = (
        (torch.arange(cells, device=shapes.device) + 0.5) * (pixels / cells)
        for cells, pixels in zip(grid, canvas, strict=True)
    )
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    return from_centres(centres[:, :, None], shapes).flatten(0, 2)


def stock_sizes(image_size: int) -> list[float]:
    return [size * image_size / 512 for size in _SIZES_AT_512]


def coverage(sizes: Sequence[float], box_sizes: Tensor, image_size: int) -> float:
    """Return the mean log of each box's best IoU. The log penalises even a rare uncovered size."""
    box_sizes = box_sizes[:: max(1, len(box_sizes) // _MAX_BOXES)].clamp(min=1)
    best = torch.zeros(len(box_sizes))
    for level, stride in enumerate(_STRIDES):
        # On average, a box's centre is a quarter of a cell from the nearest anchor's on each axis.
        boxes = from_centres(torch.tensor(min(stride, image_size) / 4), box_sizes)
        anchors = from_centres(torch.zeros(2), torch.tensor(level_shapes(sizes, level)))
        best = torch.maximum(best, iou(boxes[:, None], anchors).amax(dim=1))
    return best.clamp(min=1e-3).log().mean().item()


def fit_sizes(box_sizes: Tensor, image_size: int) -> list[float]:
    """Fit anchor sizes to (K, 2) box sizes by greedy coordinate search from the stock sizes."""
    sizes = stock_sizes(image_size)
    score = coverage(sizes, box_sizes, image_size)
    for factor in _SEARCH_FACTORS:
        while True:
            moves = [
                sorted([*sizes[:at], sizes[at] * change, *sizes[at + 1 :]])
                for at in range(len(sizes))
                for change in (factor, 1 / factor)
            ]
            best_score, best = max((coverage(move, box_sizes, image_size), move) for move in moves)
            if best_score < score + _MIN_GAIN:
                break
            score, sizes = best_score, best
    return [round(size, 1) for size in sizes]
