"""All heads as one flat row of predictions, so that a loss takes the same work for any number."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halfstep.models.yolo.head import MAX_SIZE_LOGIT, HeadOutput

_SCALE_THAT_REACHES_NEIGHBOURS = 2.0


class Grid(NamedTuple):
    """A row for each of the T anchors of all heads. Pairs are (x, y), and cells are (..., T, 2)."""

    anchors: Tensor  # (T, 2) in pixels
    cell_size: Tensor  # (T, 2) in pixels
    last_cell: Tensor  # (T, 2)
    steps: Tensor  # (T, 2): how far the flat index moves for one column, and for one row
    start: Tensor  # (T, 1): the flat index in the first cell
    scale_xy: Tensor  # (T, 1)
    reach: Tensor  # (T, 1): 1 if a cell can predict a centre in its neighbour, and else 0
    new_coords: Tensor | None  # (T, 1) mask, or None if no head has them
    reaches_neighbours: bool  # whether any head does

    @classmethod
    def of(cls, heads: Sequence[HeadOutput]) -> Self:
        table, start = [], 0
        for head in heads:
            _, rows, columns, count, _ = head.logits.shape
            scale_xy = head.layer.scale_xy
            shared = scale_xy, scale_xy >= _SCALE_THAT_REACHES_NEIGHBOURS, head.layer.new_coords
            shape = columns - 1, rows - 1, count, count * columns
            table += [(*shape, start + anchor, *shared) for anchor in range(count)]
            start += rows * columns * count
        upload = _upload if torch.compiler.is_compiling() else _upload_once
        *constants, new_coords = upload(tuple(table), heads[0].logits.device).split(
            [2, 2, 1, 1, 1, 1], dim=1
        )
        last_cell, steps, first, scales, reach = constants
        return cls(
            torch.cat([head.anchors for head in heads]),
            torch.cat([head.cell_size.expand_as(head.anchors) for head in heads]),
            last_cell,
            steps,
            first,
            scales,
            reach,
            new_coords.bool() if any(head.layer.new_coords for head in heads) else None,
            any(head.layer.scale_xy >= _SCALE_THAT_REACHES_NEIGHBOURS for head in heads),
        )

    def clamp(self, cells: Tensor) -> Tensor:
        return cells.clamp(min=0).clamp(max=self.last_cell)

    def indices(self, cells: Tensor) -> Tensor:
        """Map (N, ..., T, 2) cells to their (N, ..., T) places among an image's predictions."""
        return (cells * self.steps).long().sum(dim=-1) + self.start[:, 0].long()

    def decode(self, offsets: Tensor, growth: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Decode (..., T, 2) logits into centres and sizes, as `HeadOutput.boxes` does."""
        first = (cells + (1 - self.scale_xy) / 2) * self.cell_size
        centres = first.addcmul(offsets.sigmoid(), self.scale_xy * self.cell_size)
        factor = growth.clamp(max=MAX_SIZE_LOGIT).exp()
        if self.new_coords is not None:
            factor = torch.where(self.new_coords, (2 * growth.sigmoid()).square(), factor)
        return centres, self.anchors * factor

    def size_error(self, growth: Tensor, sizes: Tensor) -> Tensor:
        """Return darknet's error of (..., T, 2) size logits against (..., 1, 2) sizes."""
        wanted = sizes / self.anchors
        error = growth - wanted.log()
        if self.new_coords is None:
            return error
        return torch.where(self.new_coords, growth.sigmoid() - wanted.sqrt() / 2, error)


def flat_logits(heads: Sequence[HeadOutput]) -> Tensor:
    """(N, predictions, 5 + classes), ordered by head, row, column and anchor."""
    return torch.cat([head.logits.flatten(1, 3) for head in heads], dim=1)


def _upload(table: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)


_upload_once = lru_cache(maxsize=64)(_upload)  # Copying numbers to a GPU makes the host wait.
