"""Checking and decoding image files: upright, 8-bit RGB, whatever they were saved as."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from halfstep.data.cut_jpegs import END_MARK, complete_jpeg
from halfstep.data.pixel_range import NO_LEVELS, PixelRange, measure, to_8_bits
from halfstep.data.raw_images import RawImage, read_raw
from halfstep.errors import InputError, first_line
from halfstep.text_files import StrPath

USUAL_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_USUAL_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
# Pillow recognises these, but has no decoder, or runs Ghostscript on the file.
_UNREAD_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_JPEG_FORMATS = ("JPEG", "MPO")  # Phones add a preview to a JPEG, which makes it an MPO.
_END_MARKS = {"JPEG": END_MARK, "MPO": END_MARK, "PNG": b"IEND"}
_END_BYTES = 16_384
_CHUNK_BYTES = 2**20
_CUT = "JPEG files that lack their last bytes, and are read without them"
_FRAMES = "Images with several frames or pages, of which the first is used"


class Size(NamedTuple):
    width: int
    height: int


class Probe(NamedTuple):
    size: Size  # upright
    orientation: int  # from EXIF; 1 means that the image is stored upright
    checksum: int  # of the file's content, so it survives moving the file
    levels: tuple[float, ...] = NO_LEVELS  # of an image of more than 8 bits
    remark: str = ""  # the warning that counts this image, if any


def is_image(path: str, suffix: str) -> bool:
    """Go by a usual suffix. A rare one, or none, may be anything, so Pillow is asked."""
    if suffix in USUAL_SUFFIXES:
        return True
    if suffix and Image.registered_extensions().get(suffix) not in (*_formats(), "MPO"):
        return False
    try:
        with _opened(path) as file, Image.open(file, formats=_formats()):
            return True
    except InputError:
        return False


def probe(path: StrPath, *, decode: bool = False) -> Probe:
    """Read the header. Pixels are decoded on request, or if they are deep or look truncated."""
    with _opened(path) as file:
        checksum, end = 0, b""
        while chunk := file.read(_CHUNK_BYTES):
            checksum, end = zlib.crc32(chunk, checksum), (end + chunk[-64:])[-64:]
        checksum |= file.tell() % 2**31 << 32  # With the length, a million files rarely collide.
        file.seek(0)
        if raw := read_raw(file):
            levels = NO_LEVELS if raw.values.dtype == np.uint8 else measure(raw.values)
            size = _upright(raw.values.shape[1::-1], raw.orientation)
            return Probe(size, raw.orientation, checksum, levels, raw.remark)
        with Image.open(file, formats=_formats()) as image:
            orientation, remark = _orientation(image), ""
            if image.format not in _JPEG_FORMATS:
                remark = _FRAMES if getattr(image, "is_animated", False) else ""
            elif END_MARK not in end and END_MARK not in file.read():  # Others append data.
                remark = _CUT
            size, levels = _upright(image.size, orientation), NO_LEVELS
            if decode or is_deep(image) or _must_decode(image, end):
                decoded = ImageOps.exif_transpose(_loaded(image, file))
                size, levels = Size(*decoded.size), levels_of(decoded)
            return Probe(size, orientation, checksum, levels, remark)


def probe_as_version_1(path: StrPath, *, decode: bool = False) -> Probe:
    """Accept what `data.reader_version=1` does, whose checksum covers only a file's two ends."""
    with _opened(path) as file, Image.open(file, formats=_USUAL_FORMATS) as image:
        orientation = _orientation(image)
        file.seek(0)
        start = file.read(_END_BYTES)
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - _END_BYTES))
        end = file.read()
        size = _upright(image.size, orientation)
        if decode or (image.format != "MPO" and _must_decode(image, end[-64:])):
            size = Size(*ImageOps.exif_transpose(image).size)
    return Probe(size, orientation, zlib.crc32(start + end + str(length).encode()))


def read_image(
    path: StrPath, at_least: Size | None = None, pixel_range: PixelRange = None
) -> Image.Image:
    """Decode a file. With `at_least`, a large JPEG may come back smaller, which is much faster."""
    with _opened(path) as file:
        if pixel_range != "legacy" and (raw := read_raw(file)):
            return upright_rgb(_from_raw(raw, pixel_range))
        with Image.open(file, formats=_formats()) as image:
            if at_least is not None:
                image.draft(None, _upright(at_least, _orientation(image)))
            return upright_rgb(_loaded(image, file), pixel_range)


def is_deep(image: Image.Image) -> bool:
    """Whether its values have more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def levels_of(image: Image.Image) -> tuple[float, ...]:
    return measure(np.asarray(image)) if is_deep(image) else NO_LEVELS


def upright_rgb(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """An image that is upright RGB already is returned itself, and not copied."""
    image.load()  # Pillow turns a TIFF here, and then drops its orientation.
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if pixel_range != "legacy" and is_deep(image):
        image = Image.fromarray(to_8_bits(np.asarray(image), pixel_range))
    elif image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    rare = (name for name in Image.ID if name not in (*_USUAL_FORMATS, *_UNREAD_FORMATS))
    return *_USUAL_FORMATS, *rare


@contextmanager
def _opened(path: StrPath) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            yield file
    except Image.DecompressionBombError:
        raise InputError(f"{path}: is over the limit of 178 million pixels. Shrink it.") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise every kind of error for a damaged file.
        cause = (
            "not a known format" if isinstance(error, UnidentifiedImageError) else first_line(error)
        )
        raise InputError(
            f"{path}: cannot be read as an image ({cause}). Replace or remove it."
        ) from None


def _loaded(image: Image.Image, file: BinaryIO) -> Image.Image:
    try:
        image.load()
    except OSError:
        file.seek(0)
        if image.format in _JPEG_FORMATS and (completed := complete_jpeg(file.read())):
            return completed
        raise
    return image


def _from_raw(raw: RawImage, pixel_range: tuple[float, float] | None) -> Image.Image:
    values = raw.values if raw.values.dtype == np.uint8 else to_8_bits(raw.values, pixel_range)
    values = 255 - values if raw.is_inverted else values
    image = Image.fromarray(np.broadcast_to(values, (*values.shape[:2], 3)))
    if raw.alpha is not None:
        image.putalpha(Image.fromarray(raw.alpha))
    image.getexif()[ExifTags.Base.Orientation] = raw.orientation
    return image


def _must_decode(image: Image.Image, end: bytes) -> bool:
    # Pillow's versions differ on when they turn a TIFF, so its size comes from decoding.
    return image.format == "TIFF" or _END_MARKS.get(image.format or "", b"") not in end


def _upright(size: tuple[int, ...], orientation: int) -> Size:
    return Size(*size[:: -1 if orientation in QUARTER_TURNS else 1])


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info and "xmp" not in image.info:
        return 1  # getexif() is slow, and decodes a whole PNG.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]
