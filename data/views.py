"""Sampling augmented views of whole images, with the distributions of torchvision's transforms.

A view is a row of numbers, drawn on the host from the sample's own uniforms. `rendering` makes
the pixels from it on the device.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A view's columns. The window is in fractions of the image, and a negative extent flips it.
LEFT, TOP, WIDTH, HEIGHT, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY, BLUR = range(10)
# If asked for: an angle in radians, and from ERASE on x0, y0, x1, y1 in fractions of the view.
ROTATE, ERASE = 10, 11

_CROP_TRIES = 10
UNIFORMS_PER_VIEW = 2 * _CROP_TRIES + 14
UNIFORMS_TO_ROTATE_AND_ERASE = 6
_MAX_ASPECT = 4 / 3
_ERASED_AREA, _MAX_ERASED_ASPECT = (0.02, 0.33), 3.3
_BLUR_SIGMA = (0.1, 2.0)

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ViewAugmentation:
    """The `data.augment` keys of whole images. The defaults change nothing."""

    min_area: float = 1
    shift: float = 0
    flip: float = 0
    flip_vertical: float = 0
    jitter: float = 0
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    hue: float = 0
    grey: float = 0
    blur: float = 0
    rotate: float = 0
    erase: float = 0


def centre_views(sizes: NDArray[np.int64], share: float) -> NDArray[np.float32]:
    """(N, 2) image sizes → (N, 10): the central square, of `share` of the shorter side."""
    views = np.zeros((len(sizes), BLUR + 1), np.float32)
    extents = share * sizes.min(axis=1, keepdims=True) / sizes
    views[:, LEFT : HEIGHT + 1] = np.hstack([(1 - extents) / 2, extents])
    views[:, BRIGHTNESS:HUE] = 1
    return views


def draw_views(
    sizes: NDArray[np.int64], uniforms: Floats, settings: ViewAugmentation
) -> NDArray[np.float32]:
    """(N, 2) image sizes and (N, UNIFORMS_PER_VIEW) numbers in [0, 1) → (N, 10) views."""
    tries, place, shift, flip, colour, rest = np.split(
        uniforms, np.cumsum([2 * _CROP_TRIES, 2, 2, 2, 4]), axis=1
    )
    jitters, greys, blurs, sigma = rest.T
    views = centre_views(sizes, 1)
    start, extent = np.hsplit(views[:, LEFT : HEIGHT + 1].astype(np.float64), 2)
    if settings.min_area < 1:
        start, extent = _random_crops(sizes, tries, place, settings.min_area)
    reach = np.round(settings.shift * extent * sizes)  # in whole pixels, as padding and cropping is
    start = start + (np.floor(shift * (2 * reach + 1)) - reach) / sizes
    flips = flip < (settings.flip, settings.flip_vertical)
    views[:, LEFT : HEIGHT + 1] = np.hstack(
        [start + flips * extent, np.where(flips, -extent, extent)]
    )

    strengths = (settings.brightness, settings.contrast, settings.saturation, settings.hue)
    views[:, BRIGHTNESS : HUE + 1] += (
        (2 * colour - 1) * strengths * (jitters < settings.jitter)[:, None]
    )
    views[:, GREY] = greys < settings.grey
    views[:, BLUR] = (blurs < settings.blur) * np.interp(sigma, (0, 1), _BLUR_SIGMA)
    return views


def with_rotation_and_erasing(
    views: NDArray[np.float32], uniforms: Floats, settings: ViewAugmentation
) -> NDArray[np.float32]:
    """(N, 10) views and (N, UNIFORMS_TO_ROTATE_AND_ERASE) numbers in [0, 1) → (N, 15) views."""
    angle, erases, area, aspect, place = np.split(uniforms, [1, 2, 3, 4], axis=1)
    area = np.interp(area, (0, 1), _ERASED_AREA) * (erases < settings.erase)
    aspect = _MAX_ERASED_ASPECT ** (2 * aspect - 1)
    extent = np.sqrt(np.hstack([area * aspect, area / aspect])).clip(max=1)
    start = place * (1 - extent)
    radians = (2 * angle - 1) * math.radians(settings.rotate)
    return np.hstack([views, radians, start, start + extent], dtype=np.float32)


def _random_crops(
    sizes: NDArray[np.int64], tries: Floats, place: Floats, min_area: float
) -> tuple[Floats, Floats]:
    """Take the first of ten random crops that fits the image, or else a centre crop."""
    area, aspect = np.split(tries, 2, axis=1)
    area = sizes.prod(axis=1, keepdims=True) * (min_area + (1 - min_area) * area)
    aspect = np.exp((2 * aspect - 1) * math.log(_MAX_ASPECT))
    extents = np.sqrt(np.stack([area * aspect, area / aspect], axis=-1)).round()  # (N, tries, 2)
    fits = ((extents >= 1) & (extents <= sizes[:, None])).all(axis=-1)
    extent = extents[np.arange(len(sizes)), fits.argmax(axis=1)]
    start = np.floor(place * (sizes - extent + 1))

    central = np.minimum(sizes, np.round(sizes[:, ::-1] * _MAX_ASPECT))
    found = fits.any(axis=1, keepdims=True)
    start, extent = np.where(found, start, (sizes - central) // 2), np.where(found, extent, central)
    return start / sizes, extent / sizes
