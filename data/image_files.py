"""Finding and decoding image files: upright, 8-bit RGB, whatever they were saved as."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from halfstep.errors import InputError, first_line

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_CHECKSUM_BYTES = 16_384


class Size(NamedTuple):
    width: int
    height: int


def walk_files(root: Path) -> Iterator[Path]:
    """Every file below `root` in a fixed order, through links, less hidden and zip litter."""
    visited = {root.resolve()}
    for folder, subfolders, names in os.walk(root, followlinks=True):
        kept = []
        for name in sorted(subfolders):
            target = Path(folder, name).resolve()
            if not name.startswith(".") and name != "__MACOSX" and target not in visited:
                visited.add(target)
                kept.append(name)
        subfolders[:] = kept
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_size(path: Path) -> Size:
    """The upright size, without decoding the pixels where the format allows."""
    with _opened(path) as image:
        if image.format == "TIFF":  # Pillow versions differ on when they turn a TIFF.
            return Size(*ImageOps.exif_transpose(image).size)
        return Size(*image.size[:: -1 if _is_turned(image) else 1])


def read_image(path: Path, at_least: Size | None = None) -> Image.Image:
    """Decode a file. With `at_least`, a large JPEG may come back smaller, which is much faster."""
    with _opened(path) as image:
        if at_least is not None:
            width, height = at_least
            image.draft(None, (height, width) if _is_turned(image) else (width, height))
        return _to_rgb(ImageOps.exif_transpose(image))


def checksum(path: Path) -> int:
    """Tells an edited image from a moved one, by its length and its two ends."""
    with path.open("rb") as file:
        start = file.read(_CHECKSUM_BYTES)
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - _CHECKSUM_BYTES))
        return zlib.crc32(start + file.read() + str(length).encode())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path}: cannot be read as an image ({first_line(error)}). Replace or remove it."
        ) from None


def _is_turned(image: Image.Image) -> bool:
    if image.format == "PNG" and "exif" not in image.info:
        return False  # Asking a PNG for EXIF data that it lacks decodes all of it.
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
