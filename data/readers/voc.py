"""Pascal VOC: one XML file per image."""

import re
from xml.etree.ElementTree import Element, ParseError

from bs4.dammit import EncodingDetector
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from halfstep.class_names import clean_name
from halfstep.data.dataset import DIFFICULT, NORMAL
from halfstep.data.readers.file_index import FileIndex, nearest, split_path, written_parts
from halfstep.data.readers.records import Box, ParsedLabels, Record, finite_number
from halfstep.errors import InputError
from halfstep.text_files import decode, read_bytes

_MAX_BYTES = 2**24
_MAX_DEPTH = 100
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_KINDS = dict.fromkeys(("1", "1.0", "true", "yes"), DIFFICULT)
_KINDS |= dict.fromkeys(("0", "0.0", "false", "no", "", "unspecified"), NORMAL)
_UNUSUAL_TAGS = re.compile(r"xmlns|<[a-z]*[A-Z]")


def read_voc(index: FileIndex) -> ParsedLabels:
    parsed = ParsedLabels("Pascal VOC", "object")
    for file in index.files(".xml"):
        with parsed.collecting_problems():
            root = _parse(file)
            if root.tag == "annotation":
                parsed.records.append(_to_record(root, file, index))
    return parsed


def _parse(file: str) -> Element:
    raw = read_bytes(file, _MAX_BYTES)
    # Editors change the encoding without changing the declaration, so UTF-8 is still tried first.
    text = decode(raw, EncodingDetector.find_declared_encoding(raw))
    try:
        root: Element = fromstring(text.lstrip())
    except DefusedXmlException:
        raise InputError(f"{file}: declares XML entities. Remove its DOCTYPE.") from None
    except (ParseError, ValueError) as error:
        raise InputError(f"{file}: not well-formed XML ({error}). Repair or remove it.") from None
    level = [root]
    for _ in range(_MAX_DEPTH):
        if not (level := [child for element in level for child in element if len(child)]):
            break
    else:
        raise InputError(f"{file}: is nested past the limit of {_MAX_DEPTH} levels.")
    if _UNUSUAL_TAGS.search(text):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _to_record(root: Element, file: str, index: FileIndex) -> Record:
    # Direct children only: a person's <part> boxes are not objects.
    boxes = [_to_box(each, file, number) for number, each in enumerate(root.findall("object"), 1)]
    stated_name = next(reversed(written_parts(root.findtext("filename", "").strip())), "")
    # <filename> is often stale, so the file's own name comes first.
    candidates = index.images_named(split_path(file)[1]) or index.images_named(stated_name)
    if not candidates:
        raise InputError(f"{file}: no image has its name. Add the image, or remove this file.")
    width, height = (finite_number(root.findtext(f"size/{side}")) for side in ("width", "height"))
    size = (width, height) if width and height else None
    return Record(nearest(candidates, file, stated_name), file, boxes, size)


def _to_box(element: Element, file: str, number: int) -> Box:
    def problem(cause: str) -> InputError:
        return InputError(f"{file}, object {number}: {cause}")

    name, bounds = clean_name(element.findtext("name", "")), element.find("bndbox")
    if not name:
        raise problem("has no <name>. Give it its class.")
    if bounds is None:
        raise problem("has no <bndbox>. Give it one.")
    corners = []
    for corner in _CORNERS:
        text = bounds.findtext(corner)
        if (value := finite_number(text)) is None:
            found = f"is '{text.strip()}'" if text else "is missing"
            raise problem(f"<{corner}> {found}. It must be a number of pixels.")
        corners.append(value)
    flag = element.findtext("difficult", "").strip()
    if (kind := _KINDS.get(flag.lower())) is None:
        raise problem(f"<difficult> is '{flag}'. It must be 0 or 1.")
    x0, y0, x1, y1 = corners
    # Some tools keep the corners in the order in which the box was dragged.
    return Box(name, min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1), kind, number)
