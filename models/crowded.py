"""Matching an image's boxes in bounded memory, however many it has.

A batch is padded to its most crowded image, and matching compares every box with every anchor.
One image with thousands of boxes would thus cost gigabytes for each image of its batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_MAX_ORDINARY_SLOTS = 256
_MAX_PAIRS = 2**19
_MIN_CHUNK = 32


def is_crowded(boxes: Tensor) -> bool:
    """Whether (N, M, 4) padded boxes are better taken image by image, which syncs the host."""
    return boxes.shape[1] > _MAX_ORDINARY_SLOTS


def in_chunks(boxes: Tensor, anchors: int) -> tuple[Tensor, ...]:
    """Split one image's (M, 4) boxes into chunks that are cheap to compare with all anchors."""
    return torch.split(boxes, max(_MIN_CHUNK, _MAX_PAIRS // anchors))


def max_over_chunks(chunks: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `torch.cat(chunks).max(dim=0)`, without holding all the chunks at once."""
    first = next(chunks)
    (best, rows), start = first.max(dim=0), len(first)
    for chunk in chunks:
        values, indices = chunk.max(dim=0)
        rows = torch.where(values > best, indices + start, rows)
        best, start = torch.maximum(best, values), start + len(chunk)
    return best, rows
