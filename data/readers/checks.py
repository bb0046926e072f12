"""Checking each record against its image, and packing the good ones into arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfstep.data.dataset import ImageFiles, Objects, Split
from halfstep.data.image_files import QUARTER_TURNS, Probe, probe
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
    parsed: ParsedLabels, places: Sequence[int], *, decode: bool
) -> dict[int, Checked]:
    """Return the usable records by index, and report the others as problems."""
    checked = {}
    flagged: Flagged = {text: [] for text in (_EMPTY, _OVERHANG, _OTHER_SIZE, _TURNED)}
    for place in places:
        record = parsed.records[place]
        with parsed.collecting_problems():
            found = probe(record.image, decode=decode)
            boxes = _in_pixels(record, found, parsed.in_fractions, flagged)
            checked[place] = Checked(
                record.image, found, _clipped(boxes, record, found, parsed, flagged)
            )
    for message, files in flagged.items():
        parsed.count(message, files)
    return checked


def pack(items: Sequence[Checked], classes: Sequence[str]) -> Split:
    label_of = {name: label for label, name in enumerate(classes)}
    boxes = [box for item in items for box in item.boxes]
    objects = Objects(
        np.fromiter((x for box in boxes for x in box[1:5]), np.float32).reshape(-1, 4),
        np.fromiter((label_of[box.name] for box in boxes), np.int64),
        np.fromiter((box.kind for box in boxes), np.uint8),
    )
    return Split(
        ImageFiles.of([item.image for item in items], [item.probe.checksum for item in items]),
        np.array([item.probe.size for item in items], np.int64).reshape(-1, 2),
        objects,
        np.cumsum([0, *(len(item.boxes) for item in items)]),
    )


_EMPTY = "Boxes dropped for having no area"
_OVERHANG = "Boxes cut to their image, which they overhang by more than 5%"
_OTHER_SIZE = "Images whose size is not what their labels state, so that boxes may be misplaced"
_TURNED = "Images labelled before their EXIF rotation, whose boxes were turned with them"


def _in_pixels(record: Record, found: Probe, in_fractions: bool, flagged: Flagged) -> list[Box]:
    if len(record.boxes) > _MAX_BOXES:
        raise InputError(
            f"{record.source}: gives {record.image} over the limit of {_MAX_BOXES:,} boxes."
        )
    width, height = found.size
    if in_fractions:
        return [
            Box(name, x0 * width, y0 * height, x1 * width, y1 * height, kind, place)
            for name, x0, y0, x1, y1, kind, place in record.boxes
        ]
    if record.stated_size in (None, found.size):
        return record.boxes
    if found.orientation not in QUARTER_TURNS or record.stated_size != (height, width):
        flagged[_OTHER_SIZE].append(record.image)
        return record.boxes
    flagged[_TURNED].append(record.image)
    turned = []
    for name, y0, x0, y1, x1, kind, place in record.boxes:  # Each quarter turn swaps the axes.
        if found.orientation in (6, 7):
            x0, x1 = width - x1, width - x0
        if found.orientation in (7, 8):
            y0, y1 = height - y1, height - y0
        turned.append(Box(name, x0, y0, x1, y1, kind, place))
    return turned


def _clipped(
    boxes: list[Box], record: Record, found: Probe, parsed: ParsedLabels, flagged: Flagged
) -> list[Box]:
    width, height = found.size
    kept = []
    for box in boxes:
        name, x0, y0, x1, y1, kind, place = box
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
            kept.append(Box(name, x0, y0, x1, y1, kind, place))
        else:
            flagged[_EMPTY].append(record.source)
    return kept
