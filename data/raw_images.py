"""Decoding the files whose values Pillow would lose: 16-bit colour, planar and multi-band ones."""

from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

MAX_PIXELS = 178_956_970  # Pillow's own limit
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)  # TIFF's photometric interpretations
_EXTRA_BANDS = "Images of which only the red, green and blue bands are used"


class RawImage(NamedTuple):
    """An image's values as they are stored."""

    values: NDArray[Any]  # (H, W, 1) or (H, W, 3)
    alpha: NDArray[np.uint8] | None = None  # (H, W)
    orientation: int = 1
    is_inverted: bool = False
    remark: str = ""  # the warning that counts this image, if any


def read_raw(file: BinaryIO) -> RawImage | None:
    """Return None if Pillow reads the file rightly. Raise ValueError unless it is grey or RGB."""
    start = file.read(26)
    file.seek(0)
    if start.startswith(_TIFF_MARKS):
        return _read_tiff(file)
    # A PNG's header ends with its bit depth and its colour type, of which 0 is plain grey.
    if start.startswith(b"\x89PNG") and start[24:25] == b"\x10" and start[25:] != b"\0":
        return _read_png(file)
    return None


def _read_png(file: BinaryIO) -> RawImage:
    import imagecodecs  # Few datasets need it.

    with Image.open(file) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    if values.shape[2] == 3:
        return RawImage(values, None, orientation)
    return RawImage(values[..., :-1], (values[..., -1] >> 8).astype(np.uint8), orientation)


def _read_tiff(file: BinaryIO) -> RawImage | None:
    import tifffile  # Few datasets need it.

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        bands, kind = page.samplesperpixel, page.photometric
        if page.imagewidth * page.imagelength > MAX_PIXELS:
            raise Image.DecompressionBombError
        # Scientific tools save bands as pages, and describe the whole array's shape.
        if (tiff.is_shaped or tiff.is_imagej or tiff.is_ome) and tiff.series[0].size > page.size:
            shape = "×".join(map(str, tiff.series[0].shape))
            raise ValueError(f"it is a stack of {shape} values, not one grey or RGB image")
        is_plain = bands == 1 or (kind == _RGB and bands == 3 and page.planarconfig == 1)
        if kind > _RGB or (is_plain and page.dtype in (np.uint8, np.bool_)):
            return None
        # With `squeeze=False`, the axes are planes, depth, height, width and interleaved bands.
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(stored, 0, -1).reshape(page.imagelength, page.imagewidth, bands)
        orientation = int(page.tags.valueof("Orientation", 1))
        alpha = _as_alpha(values[..., -1]) if any(page.extrasamples[-1:]) else None
    if alpha is not None:
        values, bands = values[..., :-1], bands - 1
    if values.dtype.kind not in "uif" or (bands not in (1, 3) and kind != _RGB):
        raise ValueError(f"it has {bands} bands of {values.dtype}, not one grey or three RGB ones")
    remark = _EXTRA_BANDS if bands > 3 else ""
    return RawImage(values[..., :3], alpha, orientation, kind == _WHITE_IS_ZERO, remark)


def _as_alpha(band: NDArray[Any]) -> NDArray[np.uint8] | None:
    """Writers label any fourth band as alpha, even infrared. True alpha is mostly all or none."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "ui" else 1
    if np.isin(band, (0, opaque)).mean() < 0.5:
        return None
    return np.asarray(np.nan_to_num(band / opaque).clip(0, 1) * 255, np.uint8)
