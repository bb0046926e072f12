"""Checking each record against its image, and packing the good ones into arrays."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import ImageFiles, Objects, Split
from halfstep.data.image_files import QUARTER_TURNS, Probe
from halfstep.data.readers.options import Options
from halfstep.data.readers.records import Box, ParsedLabels, Record
from halfstep.errors import InputError

_MAX_BOXES = 10_000  # per image
_MAX_QUIET_OVERHANG = 0.05  # of the image; less is rounding, or the usual pixel past the edge

Flagged = dict[str, list[str]]  # warning → the files that it is about


class Checked(NamedTuple):
    image: str
    probe: Probe
    boxes: list[Box]  # in the upright image's pixels, inside it, each with an area


def check_records(
    parsed: ParsedLabels, places: Sequence[int], options: Options, *, decode: bool
) -> dict[int, Checked]:
    """Return the usable records by index, and report the others as problems."""
    probes = {}
    for place in places:
        with parsed.collecting_problems():
            probes[place] = options.probe(parsed.records[place].image, decode)
    # Only a quarter turn shows in a stated size, so those images speak for the other rotated ones.
    shown = {_is_as_stored(parsed.records[place], found) for place, found in probes.items()}
    shown.discard(None)
    tool_ignores_exif = shown.pop() if len(shown) == 1 and options.version > 1 else None

    checked = {}
    flagged: Flagged = defaultdict(list, {text: [] for text in (_EMPTY, _OVERHANG, _OTHER_SIZE)})
    for place, found in probes.items():
        record = parsed.records[place]
        if found.remark:
            flagged[found.remark].append(record.image)
        with parsed.collecting_problems():
            boxes = _in_pixels(record, found, parsed.in_fractions, flagged)
            if found.orientation != 1:
                boxes = _upright(boxes, record, found, tool_ignores_exif, flagged)
            checked[place] = Checked(
                record.image, found, _clipped(boxes, record, found, parsed, flagged)
            )
    for message, files in flagged.items():
        parsed.count(message, files, _UNCERTAIN_ADVICE if message == _UNCERTAIN else "")
    return checked


def pack(items: Sequence[Checked], classes: Sequence[str]) -> Split:
    label_of = {name: label for label, name in enumerate(classes)}
    boxes = [box for item in items for box in item.boxes]
    objects = Objects(
        np.fromiter((x for box in boxes for x in box[1:5]), np.float32).reshape(-1, 4),
        np.fromiter((label_of[box.name] for box in boxes), np.int64),
        np.fromiter((box.kind for box in boxes), np.uint8),
    )
    areas = np.fromiter((box.area for box in boxes), np.float64)
    return Split(
        ImageFiles.probed([item.image for item in items], [item.probe for item in items]),
        np.array([item.probe.size for item in items], np.int64).reshape(-1, 2),
        objects,
        np.cumsum([0, *(len(item.boxes) for item in items)]),
        None if np.isnan(areas).all() else areas,
    )


_EMPTY = "Boxes dropped for having no area"
_OVERHANG = "Boxes cut to their image, which they overhang by more than 5%"
_OTHER_SIZE = "Images whose size is not what their labels state, so that boxes may be misplaced"
_TURNED = "Images labelled before their EXIF rotation, whose boxes were turned with them"
_TURNED_ALIKE = "Half-turned, mirrored or square images whose boxes were turned like the others"
_UNCERTAIN = "Images with an EXIF rotation, whose boxes are taken as drawn on the upright image"
_UNCERTAIN_ADVICE = (
    "Darknet and some labelling tools ignore EXIF. If `halfstep check` draws the boxes beside "
    "their objects, remove the images' orientation tags."
)


def _in_pixels(record: Record, found: Probe, in_fractions: bool, flagged: Flagged) -> list[Box]:
    if len(record.boxes) > _MAX_BOXES:
        raise InputError(
            f"{record.source}: gives {record.image} over the limit of {_MAX_BOXES:,} boxes."
        )
    width, height = found.size
    if in_fractions:
        return [
            Box(name, x0 * width, y0 * height, x1 * width, y1 * height, kind, place)
            for name, x0, y0, x1, y1, kind, place, _ in record.boxes
        ]
    if record.stated_size not in (None, found.size) and not _is_as_stored(record, found):
        flagged[_OTHER_SIZE].append(record.image)
    return record.boxes


def _is_as_stored(record: Record, found: Probe) -> bool | None:
    """Tell whether the labels were drawn before the EXIF rotation. None if nothing shows it."""
    width, height = found.size
    if found.orientation not in QUARTER_TURNS or width == height:
        return None
    if record.stated_size == (height, width):
        return True
    return False if record.stated_size == (width, height) else None


def _upright(
    boxes: list[Box], record: Record, found: Probe, tool_ignores_exif: bool | None, flagged: Flagged
) -> list[Box]:
    shown = _is_as_stored(record, found)
    is_as_stored = tool_ignores_exif if shown is None else shown
    if is_as_stored is None and boxes:
        flagged[_UNCERTAIN].append(record.image)
    if not is_as_stored:
        return boxes
    flagged[_TURNED if shown else _TURNED_ALIKE].append(record.image)
    (width, height), turned = found.size, []
    for name, x0, y0, x1, y1, kind, place, area in boxes:
        if found.orientation in QUARTER_TURNS:
            x0, y0, x1, y1 = y0, x0, y1, x1
        if found.orientation in (2, 3, 6, 7):
            x0, x1 = width - x1, width - x0
        if found.orientation in (3, 4, 7, 8):
            y0, y1 = height - y1, height - y0
        turned.append(Box(name, x0, y0, x1, y1, kind, place, area))
    return turned


def _clipped(
    boxes: list[Box], record: Record, found: Probe, parsed: ParsedLabels, flagged: Flagged
) -> list[Box]:
    width, height = found.size
    kept = []
    for box in boxes:
        name, x0, y0, x1, y1, kind, place, area = box
        if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height and (x1 > 1 or y1 > 1):
            kept.append(box)
            continue
        where = f"{record.source}, {parsed.place_word} {place}"
        if x0 > width or y0 > height or x1 < 0 or y1 < 0:
            raise InputError(
                f"{where}: lies outside its {width}×{height} image. Correct the box, or restore "
                "the image's size."
            )
        if 0 < x1 - x0 < 1 and 0 < y1 - y0 < 1 and max(x1, y1) <= 1 and not parsed.in_fractions:
            raise InputError(f"{where}: is in fractions of the image. Give it in pixels.")
        if max(-x0 / width, -y0 / height, x1 / width - 1, y1 / height - 1) > _MAX_QUIET_OVERHANG:
            flagged[_OVERHANG].append(record.source)
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if x1 > x0 and y1 > y0:
            kept.append(Box(name, x0, y0, x1, y1, kind, place, area))
        else:
            flagged[_EMPTY].append(record.source)
    return kept
