"""Telling COCO and LabelMe files from other JSON without parsing them, and parsing them."""

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep.data.readers.file_index import FileIndex, split_path
from halfstep.data.readers.ledger import Ledger
from halfstep.errors import InputError

_MAX_BYTES = 2**33
_SNIFFED_BYTES = 2**16
_COCO_SIGNS = (b'"file_name"', b'"category_id"', b'"categories"', b'"images"')
_LABELME_SIGNS = (b'"imagePath"', b'"imageHeight"', b'"shape_type"', b'"points"')
_OTHER_COCO_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


class JsonFiles(NamedTuple):
    coco: list[str]
    labelme: list[str]


def sort_json_files(files: list[str], index: FileIndex) -> JsonFiles:
    """The official COCO files for other tasks are passed over, unless there are no others."""
    coco, labelme, unreadable = [], [], []
    for file in files:
        ends = _ends(file)
        if sum(sign in ends for sign in _COCO_SIGNS) >= 2:
            coco.append(file)
        elif b'"shapes"' in ends and any(sign in ends for sign in _LABELME_SIGNS):
            labelme.append(file)
        elif not ends and index.images_named(split_path(file)[1]):
            unreadable.append(file)
    boxes = [file for file in coco if not split_path(file)[1].startswith(_OTHER_COCO_TASKS)]
    return JsonFiles(boxes or coco, labelme + unreadable if labelme else [])


def load_json(
    file: str, ledger: Ledger, hook: Callable[[dict[str, Any]], Any] | None = None
) -> Any:
    try:
        return json.loads(ledger.read_text(file, _MAX_BYTES), object_hook=hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Export it again."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{file}: is nested too deeply, or holds an absurd number.") from None


def _ends(file: str) -> bytes:
    try:
        with open(file, "rb") as content:
            start = content.read(_SNIFFED_BYTES)
            content.seek(max(len(start), content.seek(0, os.SEEK_END) - _SNIFFED_BYTES))
            return (start + content.read()).replace(b"\0", b"")  # UTF-16 has zero bytes.
    except FileNotFoundError:
        return b""
    except OSError:
        return b"".join(_COCO_SIGNS)  # so that reading it names the cause
