"""The output of the format readers: each image's objects, as its label file states them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halfstep.data.readers.file_index import FileIndex, nearest, split_path, written_parts
from halfstep.data.readers.ledger import Ledger

ROTATED = "Rotated boxes, each replaced by the upright box that encloses it"
Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    name: str
    x0: float
    y0: float
    x1: float
    y1: float
    kind: int
    place: object  # its line, number or id in the label file
    area: float = math.nan  # if the file states one, which for COCO is the mask's


class Record(NamedTuple):
    image: str
    source: str  # the label file
    boxes: list[Box]
    stated_size: tuple[float, float] | None = None


@dataclass(kw_only=True)
class ParsedLabels(Ledger):
    title: str
    place_word: str  # what a box's `place` is
    in_fractions: bool = False  # of the image's size, rather than in pixels
    records: list[Record] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # those that the files declare, in order
    roles: dict[str, str] = field(default_factory=dict)  # label file → split, where its name tells
    orphans: list[tuple[str, str]] = field(default_factory=list)  # label file, and what it lacks
    spoiled: set[str] = field(default_factory=set)  # images whose labels are broken
    coco_ids: dict[str, Any] = field(default_factory=dict)  # as in `SplitDataset`

    def add_beside_image(
        self,
        index: FileIndex,
        file: str,
        written: str,
        boxes: list[Box],
        size: tuple[object, object],
    ) -> None:
        """Add the record of a file that labels one image, whose name is `written` in it."""
        name = next(reversed(written_parts(written.strip())), "")
        # The written name is often stale, so the file's own name comes first.
        if candidates := index.images_named(split_path(file)[1]) or index.images_named(name):
            self.records.append(
                Record(nearest(candidates, file, name), file, boxes, as_size(*size))
            )
        else:
            self.add_orphan(file)

    def add_orphan(self, file: str) -> None:
        self.orphans.append((file, "no image has its name. Add the image, or remove this file."))


def as_size(width: object, height: object) -> tuple[float, float] | None:
    across, down = finite_number(width), finite_number(height)
    return (across, down) if across and down else None


def enclosing(corners: Corners, radians: float) -> Corners:
    """Return the upright box around a box that is rotated about its centre."""
    x0, y0, x1, y1 = corners
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    across, down = (x1 - x0) * cos + (y1 - y0) * sin, (x1 - x0) * sin + (y1 - y0) * cos
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    return x - across / 2, y - down / 2, x + across / 2, y + down / 2


def finite_number(value: object) -> float | None:
    """Parse a number, which may have a decimal comma. Return None unless it is finite."""
    if isinstance(value, str) and "," in value:
        whole, _, part = value.strip().partition(",")
        if len(part) == 3 and whole.lstrip("+-0"):  # 1,234 could be either of two numbers.
            return None
        value = f"{whole}.{part}"
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
