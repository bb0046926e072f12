"""LabelMe: one JSON file per image. Every shape with an area becomes its enclosing box."""

import math
from typing import Any

from halfstep.class_names import clean_name
from halfstep.data.dataset import DIFFICULT, NORMAL
from halfstep.data.readers.file_index import FileIndex
from halfstep.data.readers.json_files import load_json
from halfstep.data.readers.records import Box, ParsedLabels, finite_number
from halfstep.errors import InputError

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(index: FileIndex, files: list[str], encoding: str | None) -> ParsedLabels:
    parsed = ParsedLabels(encoding, title="LabelMe JSON", place_word="shape")
    without_area: list[str] = []
    for file in files:
        with parsed.collecting_problems():
            document = load_json(file, parsed)
            shapes = document.get("shapes") if isinstance(document, dict) else None
            if not isinstance(shapes, list) or not all(isinstance(each, dict) for each in shapes):
                raise InputError(f"{file}: 'shapes' must be a list of objects. Save it again.")
            objects: dict[object, Box] = {}
            for number, shape in enumerate(shapes, start=1):
                if shape.get("shape_type") in _WITHOUT_AREA:
                    without_area.append(f"{file}, shape {number}")
                    continue
                box = _to_box(shape, file, number)
                # The polygons of one group are the visible parts of one object.
                is_part = shape.get("group_id") is not None and shape.get("shape_type") == "polygon"
                key = (box.name, str(shape["group_id"])) if is_part else number
                objects[key] = _joined(objects[key], box) if key in objects else box
            size = document.get("imageWidth"), document.get("imageHeight")
            written = str(document.get("imagePath") or "")
            parsed.add_beside_image(index, file, written, list(objects.values()), size)
    parsed.count("Points and lines left out for having no area", without_area)
    return parsed


def _to_box(shape: dict[str, Any], file: str, number: int) -> Box:
    if not (name := clean_name("" if shape.get("label") is None else str(shape["label"]))):
        raise InputError(f"{file}, shape {number}: has no label. Give it its class.")
    points = shape["points"] if isinstance(shape.get("points"), list) else []
    pairs = [each for each in points if isinstance(each, list) and len(each) == 2]
    xs, ys = (
        [value for pair in pairs if (value := finite_number(pair[axis])) is not None]
        for axis in (0, 1)
    )
    if not len(xs) == len(ys) == len(points) >= 2:
        raise InputError(f"{file}, shape {number}: its points must be two or more [x, y] pairs.")
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        xs, ys = [xs[0] - radius, xs[0] + radius], [ys[0] - radius, ys[0] + radius]
    kind = DIFFICULT if shape.get("difficult") is True else NORMAL
    return Box(name, min(xs), min(ys), max(xs), max(ys), kind, number)


def _joined(first: Box, second: Box) -> Box:
    x0, y0 = min(first.x0, second.x0), min(first.y0, second.y0)
    return first._replace(x0=x0, y0=y0, x1=max(first.x1, second.x1), y1=max(first.y1, second.y1))
