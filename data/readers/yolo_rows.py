"""The rows of YOLO label files: a class number and four fractions, and perhaps more columns."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from halfstep.class_names import MAX_CLASSES
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.records import Corners, finite_number
from halfstep.errors import InputError
from halfstep.text_files import read_text

MAX_BYTES = 2**24
_SLACK = 0.5  # A box may hang over the edge; one this far out is not in fractions.
_LANDMARK_SLACK = 0.75  # A landmark lies within this many box sizes of its box's centre.
_MAX_POLYGON_BY_CHANCE = 9  # columns; a triangle or a rotated box often fits inside a would-be box


class Row(NamedTuple):
    line: int
    label: int
    values: list[float]


def read_rows(file: str) -> list[Row]:
    rows, problems = [], []
    for number, line in enumerate(read_text(file, MAX_BYTES).splitlines(), start=1):
        if text := line.partition("#")[0].strip():
            try:
                rows.append(_to_row(text, number))
            except InputError as problem:
                problems.append(f"{file}, line {number}: {problem}")
    if problems:
        more = f" (And {len(problems) - 1} more lines.)" if len(problems) > 1 else ""
        raise InputError(problems[0] + more)
    return rows


def has_landmarks(rows: dict[str, list[Row]], ledger: Ledger, version: int) -> bool:
    """Decide whether long rows are polygons or boxes with landmarks, and say which was taken."""
    long = [(file, row) for file, row in _each(rows) if len(row.values) > 5]
    lengths = {len(row.values) + 1 for _, row in long}
    verdict = len(lengths) == 1 and version > 1
    verdict = verdict and all(_could_be_box_with_landmarks(row.values) for _, row in long)
    if verdict and max(lengths) <= _MAX_POLYGON_BY_CHANCE:
        verdict = not all(_could_be_polygon(row.values) for _, row in long)
    places = [f"{file}, line {row.line}" for file, row in long]
    if verdict:
        what = "Rows taken as a box with landmarks, which are not used"
        ledger.count(what, places, "kpt_shape in the dataset's YAML confirms it.")
    else:
        advice = "If they are boxes with landmarks, add kpt_shape to the dataset's YAML."
        ledger.count("Rows taken as polygons, each replaced by its enclosing box", places, advice)
    return verdict


def count_sixth_columns(rows: dict[str, list[Row]], ledger: Ledger) -> None:
    found = {
        f"{file}, line {row.line}": row.values[4]
        for file, row in _each(rows)
        if len(row.values) == 5
    }
    if all(0 <= value <= 1 for value in found.values()):
        advice = "It may be a score."
    else:
        advice = (
            "It is no score, and may be an angle or a track. For rotated boxes, export the four "
            "corners instead, or else the boxes are trained on unrotated."
        )
    ledger.count("Rows with a sixth column, which is not used", list(found), advice)


def to_corners(values: list[float], with_landmarks: bool) -> Corners:
    is_polygon = len(values) > 5 and not with_landmarks
    if is_polygon and len(values) % 2:
        raise InputError(
            f"its {len(values) + 1} columns are neither a box nor a polygon. Correct it, or add "
            "kpt_shape to the dataset's YAML if they are a box with landmarks."
        )
    values = values if is_polygon else values[:4]
    if max(values) > 1 + _SLACK or min(values) < -_SLACK:
        raise InputError(
            "its numbers look like pixels. Divide them by the image's width and height."
        )
    if is_polygon:
        xs, ys = values[::2], values[1::2]
        return min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    if width < 0 or height < 0:
        raise InputError("its width or height is negative. Correct it.")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _each(rows: dict[str, list[Row]]) -> Iterator[tuple[str, Row]]:
    return ((file, row) for file, each in rows.items() for row in each)


def _to_row(text: str, line: int) -> Row:
    cells = text.split()
    if "," in text or ";" in text or '"' in text:
        cells = [cell.strip(',"') for cell in text.replace(";", " ").split() if cell.strip(',"')]
        # Commas separate the columns if nothing else does; otherwise they are decimal commas.
        cells = (
            [cell.replace(",", ".") for cell in cells]
            if len(cells) >= 5
            else re.findall(r'[^\s,;"]+', text)
        )
    numbers = [number for number in map(finite_number, cells) if number is not None]
    if len(numbers) < max(len(cells), 5):
        raise InputError(
            f"'{text[:60]}' is not: class, centre x, centre y, width, height. Correct it."
        )
    if not numbers[0].is_integer() or not 0 <= numbers[0] < MAX_CLASSES:
        raise InputError(
            f"class {cells[0]} is not a whole number from 0 to {MAX_CLASSES - 1:,}. Correct it."
        )
    return Row(line, int(numbers[0]), numbers[1:])


def _could_be_polygon(values: Sequence[float]) -> bool:
    return len(values) % 2 == 0 and min(values) >= -_SLACK and max(values) <= 1 + _SLACK


def _could_be_box_with_landmarks(values: Sequence[float]) -> bool:
    """A landmark is x, y and perhaps a visibility. One that is not marked is at 0 or -1."""
    x, y, width, height, *rest = values
    if not (0 <= x <= 1 and 0 <= y <= 1 and 0 < width <= 1 and 0 < height <= 1):
        return False
    if not _could_be_polygon(values):
        return max(rest) <= 2
    is_inside = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.55
    return is_inside and any(
        all(
            (across <= 0 and down <= 0)
            or max(abs(across - x) / width, abs(down - y) / height) <= _LANDMARK_SLACK
            for across, down in zip(rest[::step], rest[1::step], strict=True)
        )
        for step in (2, 3)
        if len(rest) % step == 0
    )
