"""Checking and decoding image files: upright, 8-bit RGB, whatever they were saved as."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from halfstep.errors import InputError, first_line
from halfstep.text_files import StrPath

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_END_MARKS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_CHECKSUM_BYTES = 16_384


class Size(NamedTuple):
    width: int
    height: int


class Probe(NamedTuple):
    size: Size  # upright
    orientation: int  # from EXIF; 1 means that the image is stored upright
    checksum: int  # of the file's length and both its ends; it survives moving the file


def probe(path: StrPath, *, decode: bool = False) -> Probe:
    """Read the header. The pixels are decoded only on request, or if the file looks truncated."""
    with _opened(path) as (file, image):
        orientation = _orientation(image)
        file.seek(0)
        start = file.read(_CHECKSUM_BYTES)
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - _CHECKSUM_BYTES))
        end = file.read()
        size = Size(*image.size[:: -1 if orientation in QUARTER_TURNS else 1])
        mark = _END_MARKS.get(image.format or "")
        # Pillow's versions differ on when they turn a TIFF, so its size comes from decoding.
        must_decode = decode or image.format == "TIFF" or (mark and mark not in end[-64:])
    if must_decode:
        size = Size(*read_image(path).size)
    return Probe(size, orientation, zlib.crc32(start + end + str(length).encode()))


def read_image(path: StrPath, at_least: Size | None = None) -> Image.Image:
    """Decode a file. With `at_least`, a large JPEG may come back smaller, which is much faster."""
    with _opened(path) as (_, image):
        if at_least is not None:
            image.draft(None, at_least[::-1] if _orientation(image) in QUARTER_TURNS else at_least)
        return upright_rgb(image)


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[BinaryIO, Image.Image]]:
    try:
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:  # noqa: PTH123
            yield file, image
    except Image.DecompressionBombError:
        raise InputError(f"{path}: is over the limit of 178 million pixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = (
            "not a known format" if isinstance(error, UnidentifiedImageError) else first_line(error)
        )
        raise InputError(
            f"{path}: cannot be read as an image ({cause}). Replace or remove it."
        ) from None


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info and "xmp" not in image.info:
        return 1  # getexif() is slow, and decodes a whole PNG.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
