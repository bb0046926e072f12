"""Decoding a YOLO head's logits into boxes and scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models.boxes import from_centres
from halfstep.models.yolo.layers import Head

OBJECTNESS = 4
CLASSES = slice(5, None)

MAX_SIZE_LOGIT = 10.0  # Keeps exp(), and the box areas computed from it, finite.


class HeadOutput(NamedTuple):
    logits: Tensor  # (N, rows, columns, A, 5 + classes), fp32
    anchors: Tensor  # (A, 2) in pixels
    cell_size: Tensor  # (2,): width and height in pixels
    layer: Head

    def boxes(self) -> Tensor:
        """Return all (N, cells, A, 4) boxes, with the cells in row-major order."""
        rows, columns = (torch.arange(n, device=self.logits.device) for n in self.logits.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        offsets = self.layer.scale_xy * (self.logits[..., :2].sigmoid() - 0.5) + 0.5
        if self.layer.new_coords:
            growth = (2 * self.logits[..., 2:4].sigmoid()).square()
        else:
            growth = self.logits[..., 2:4].clamp(max=MAX_SIZE_LOGIT).exp()
        centres = (cells[:, :, None] + offsets) * self.cell_size
        return from_centres(centres, self.anchors * growth).flatten(1, 2)

    def scores(self) -> Tensor:
        """Return the (N, cells, A, classes) scores: objectness times class probability."""
        logits = self.logits.flatten(1, 2)
        return logits[..., OBJECTNESS, None].sigmoid() * logits[..., CLASSES].sigmoid()
