"""The meaning of a YOLO head's output."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.models.boxes import from_centres

BOX_VALUES = ("x", "y", "width", "height", "objectness")
OBJECTNESS = 4
CLASSES = slice(len(BOX_VALUES), None)

_CENTRE_RANGE = 2.0  # Darknet's scale_x_y. At 2, a cell reaches half a cell into its neighbours.
_MOST_SIZE_LOGIT = 10.0  # keeps exp() and the areas that follow finite


class HeadOutput(NamedTuple):
    logits: Tensor  # (N, rows, columns, A, 5 + classes), fp32
    anchors: Tensor  # (A, 2) in pixels
    stride: int

    def decode(self, logits: Tensor, cells: Tensor) -> Tensor:
        """(..., A, 4+) logits, at cells (..., 1, 2) given as column and row → (..., A, 4) boxes."""
        offsets = _CENTRE_RANGE * (logits[..., :2].sigmoid() - 0.5) + 0.5
        sizes = self.anchors * logits[..., 2:4].clamp(max=_MOST_SIZE_LOGIT).exp()
        return from_centres((cells + offsets) * self.stride, sizes)

    def scored_boxes(self) -> tuple[Tensor, Tensor]:
        """(N, P, 4) boxes and (N, P, classes) scores, by row, then column, then anchor."""
        rows, columns = (torch.arange(n, device=self.logits.device) for n in self.logits.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        boxes = self.decode(self.logits, cells[:, :, None])
        scores = self.logits[..., OBJECTNESS, None].sigmoid() * self.logits[..., CLASSES].sigmoid()
        return boxes.flatten(1, 3), scores.flatten(1, 3)
