"""The ranked label issues as a table, a CSV file and sheets of pictures."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from halfstep.data.dataset import ImageSplit, Split
from halfstep.data.image_files import Size
from halfstep.files import write_csv
from halfstep.models.label_issues import Box, LabelIssue
from halfstep.terminal import table
from halfstep.visualization.charts import never_failing
from halfstep.visualization.dataset_pictures import image_name
from halfstep.visualization.drawing import Label, draw_labels, save_grid

_STEM = "label_issues"
_PRINTED, _PER_SHEET, _COLUMNS = 10, 20, 5
_TILE_SIDE = 320
_MAX_OTHERS = 8  # More labels would hide the one in question.
_CONTEXT, _MIN_VIEW = 3, 128  # A picture spans this many times its boxes, and this many pixels.
_RED, _BLUE, _GREEN = range(3)  # the class ids that are drawn in these colours
_CORNERS = ("x0", "y0", "x1", "y1")


@dataclass(frozen=True)
class IssueList:
    issues: list[LabelIssue]  # the likeliest first
    split: Split | ImageSplit  # the images of all splits
    split_names: list[str]  # each image's
    classes: list[str]

    def describe(self) -> str:
        if not self.issues:
            return "The model contradicts no label."
        rows = [["issue", "split", "image", "label", "predicted", "score"]]
        for score, kind, image, *boxes in self.issues[:_PRINTED]:
            where = self.split_names[image], image_name(self.split, image)
            rows.append([kind, *where, *map(self._name, boxes), f"{score:.2f}"])
        return f"Labels to look at, the likeliest first:\n{table(rows, left_aligned=5)}"

    def write(self, folder: Path, top: int) -> list[str]:
        """Write them all and draw the first `top`. Return the files' names."""
        write_csv(folder / f"{_STEM}.csv", self._csv_rows())
        for stale in folder.glob(f"{_STEM}_[0-9]*.jpg"):
            stale.unlink()
        written, drawn = [f"{_STEM}.csv"], list(enumerate(self.issues[:top], 1))
        for number, start in enumerate(range(0, len(drawn), _PER_SHEET), 1):
            sheet, name = drawn[start : start + _PER_SHEET], f"{_STEM}_{number}.jpg"
            with never_failing(name):
                captions = [self._caption(rank, each) for rank, each in sheet]
                tiles = [self._draw(each) for _, each in sheet]
                save_grid(tiles, _COLUMNS, folder / name, captions, quality=90)
                written.append(name)
        return written

    def _name(self, box: Box | None) -> str:
        return self.classes[box.label] if box else ""

    def _caption(self, rank: int, issue: LabelIssue) -> str:
        image = image_name(self.split, issue.image)
        return f"{rank}. {issue.kind} in {self.split_names[issue.image]}: {image}"

    def _csv_rows(self) -> list[list[str]]:
        rows = [["rank", "score", "issue", "split", "image", "label", "predicted", "confidence"]]
        if self.split.has_boxes:
            rows[0] += [*_CORNERS, *(f"predicted_{each}" for each in _CORNERS)]
        for rank, (score, kind, image, given, predicted) in enumerate(self.issues, 1):
            path = str(self.split.images.path(image) or image_name(self.split, image))
            row = [str(rank), f"{score:.4f}", kind, self.split_names[image], path]
            row += [self._name(given), self._name(predicted)]
            row += [f"{predicted.confidence:.4f}" if predicted else ""]
            for box in (given, predicted) if self.split.has_boxes else ():
                row += [f"{each:.1f}" for each in box.corners] if box and box.corners else 4 * [""]
            rows.append(row)
        return rows

    def _draw(self, issue: LabelIssue) -> Image.Image:
        """The label in red and the prediction in green, among the nearest other labels in blue."""
        size = Size(*self.split.sizes[issue.image].tolist())
        image = self.split.images.read(issue.image, size)
        sides = (issue.given, "label", _RED), (issue.predicted, "model", _GREEN)
        labels = [
            Label(f"{whose}: {self._name(box)}", colour, box.corners, box.confidence)
            for box, whose, colour in sides
            if box
        ]
        if not self.split.has_boxes:
            return draw_labels(image, labels, _TILE_SIDE)

        boxes = np.array([each.box for each in labels])
        view = _view(boxes, np.array(size))
        others = [
            Label(self.classes[label], _BLUE, box)
            for box, label, _ in self.split.ground_truth(issue.image)
            if not (issue.given and (label, box) == issue.given[:2])
            and (np.maximum(box[:2], view[:2]) < np.minimum(box[2:], view[2:])).all()
        ]
        others.sort(key=lambda each: np.abs(np.array(each.box) - boxes.mean(axis=0)).sum())
        origin = np.tile(view[:2], 2)
        shown = others[:_MAX_OTHERS] + labels
        moved = [each._replace(box=(np.array(each.box) - origin).tolist()) for each in shown]
        return draw_labels(image.crop(tuple(view.tolist())), moved, _TILE_SIDE)


def _view(boxes: NDArray[np.float64], size: NDArray[np.int64]) -> NDArray[np.int64]:
    """The part of an image that shows these boxes and their surroundings, as x0, y0, x1, y1."""
    start, end = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    sides = np.minimum(size, max(_MIN_VIEW, _CONTEXT * (end - start).max()))
    corner = ((start + end - sides) / 2).clip(0, size - sides)
    return np.concatenate([corner, corner + sides]).round().astype(np.int64)
