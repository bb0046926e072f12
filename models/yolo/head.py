"""Decoding a YOLO head's logits into boxes and scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models.boxes import from_centres
from halfstep.models.yolo.layers import Head

OBJECTNESS = 4
CLASSES = slice(5, None)

_MAX_SIZE_LOGIT = 10.0  # Keeps exp(), and the box areas computed from it, finite.


class HeadOutput(NamedTuple):
    logits: Tensor  # (N, rows, columns, A, 5 + classes), fp32
    anchors: Tensor  # (A, 2) in pixels
    cell_size: Tensor  # (2,): width and height in pixels
    layer: Head

    def decode(self, logits: Tensor, cells: Tensor) -> Tensor:
        """Decode (..., A, 4+) logits at (..., 1, 2) cells (column, row) into (..., A, 4) boxes."""
        offsets = self.layer.scale_xy * (logits[..., :2].sigmoid() - 0.5) + 0.5
        if self.layer.new_coords:
            growth = (2 * logits[..., 2:4].sigmoid()).square()
        else:
            growth = logits[..., 2:4].clamp(max=_MAX_SIZE_LOGIT).exp()
        return from_centres((cells + offsets) * self.cell_size, self.anchors * growth)

    def size_error(self, logits: Tensor, sizes: Tensor) -> Tensor:
        """Return darknet's (..., A, 2) error of (..., A, 4+) logits against (..., 1, 2) sizes."""
        growth = sizes / self.anchors
        if self.layer.new_coords:
            return logits[..., 2:4].sigmoid() - growth.sqrt() / 2
        return logits[..., 2:4] - growth.log()

    def boxes(self) -> Tensor:
        """Return all (N, cells, A, 4) boxes, with the cells in row-major order."""
        rows, columns = (torch.arange(n, device=self.logits.device) for n in self.logits.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        return self.decode(self.logits, cells[:, :, None]).flatten(1, 2)

    def scores(self) -> Tensor:
        """Return the (N, cells, A, classes) scores: objectness times class probability."""
        logits = self.logits.flatten(1, 2)
        return logits[..., OBJECTNESS, None].sigmoid() * logits[..., CLASSES].sigmoid()

    def on_grid(self, cells: Tensor) -> Tensor:
        """Clamp (..., 2) cells, given as (column, row), to the grid."""
        _, rows, columns, _, _ = self.logits.shape
        column, row = cells[..., 0].clamp(0, columns - 1), cells[..., 1].clamp(0, rows - 1)
        return torch.stack([column, row], dim=-1)

    def at(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, K, A) flat indices and (N, K, A, values) logits of (N, K, 2) cells."""
        _, _, columns, anchors, values = self.logits.shape
        indices = (
            (cells[..., 1] * columns + cells[..., 0]).long()[..., None].expand(-1, -1, anchors)
        )
        index = indices[..., None].expand(-1, -1, -1, values)
        return indices, self.logits.flatten(1, 2).gather(1, index)
