"""Parsing one Pascal VOC annotation file."""

import math
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from halfstep.data.text_files import read_text
from halfstep.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_FLAGS["unspecified"] = False
_DECLARATION = re.compile(r"\s*<\?xml[^>]*?(?:encoding\s*=\s*[\"']([\w.-]+)[\"'][^>]*)?\?>")


class VocObject(NamedTuple):
    name: str
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
    difficult: bool


class VocAnnotation(NamedTuple):
    filename: str  # often stale, so only a hint
    stated_size: tuple[float, float] | None
    objects: list[VocObject]


def parse_annotation(path: Path) -> VocAnnotation | None:
    """The file's content, or None for XML of another kind."""
    root = _parse(path)
    if root.tag != "annotation":
        return None
    # Direct children only: a person's <part> boxes are not objects.
    objects = [
        _parse_object(element, f"{path}, object {number}")
        for number, element in enumerate(root.findall("object"), start=1)
    ]
    width, height = (_number(_text(root, f"size/{side}")) for side in ("width", "height"))
    filename = re.split(r"[\\/]", _text(root, "filename"))[-1]
    return VocAnnotation(filename, (width, height) if width and height else None, objects)


def _parse(path: Path) -> Element:
    # Editors change the encoding without changing the declaration, so it is only a fallback.
    declaration = _DECLARATION.match(read_text(path))
    text = read_text(path, fallback_encoding=declaration and declaration[1])
    text = _DECLARATION.sub(lambda found: "\n" * found[0].count("\n"), text, count=1)
    try:
        root: Element = ElementTree.fromstring(text)
    except ParseError as error:
        raise InputError(f"{path}: not well-formed XML ({error}). Repair or remove it.") from None
    except DefusedXmlException:
        raise InputError(f"{path}: declares XML entities. Remove its DOCTYPE.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return root


def _parse_object(element: Element, where: str) -> VocObject:
    name = _text(element, "name")
    if not name:
        raise InputError(f"{where}: has no <name>. Give it its class.")
    corners = []
    for corner in _CORNERS:
        text = _text(element, f"bndbox/{corner}")
        value = _number(text)
        if value is None:
            found = f"is '{text}'" if text else "is missing"
            raise InputError(f"{where}: <{corner}> {found}. It must be a number of pixels.")
        corners.append(value)
    flag = _text(element, "difficult")
    if flag.lower() not in _FLAGS:
        raise InputError(f"{where}: <difficult> is '{flag}'. It must be 0 or 1.")
    # Some tools keep the corners in the order in which the box was dragged.
    (x0, x1), (y0, y1) = sorted(corners[::2]), sorted(corners[1::2])
    return VocObject(name, (x0, y0, x1, y1), _FLAGS[flag.lower()])


def _text(element: Element, path: str) -> str:
    return unicodedata.normalize("NFC", " ".join(element.findtext(path, "").split()))


def _number(text: str) -> float | None:
    if not re.fullmatch(r"\d{1,3},\d{3}", text):  # 1,234 could be either of two numbers.
        text = text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
