"""Rendering augmented views a batch at a time, on the device that holds the images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from halfstep.data.views import (
    BLUR,
    BRIGHTNESS,
    CONTRAST,
    ERASE,
    GREY,
    HEIGHT,
    HUE,
    LEFT,
    ROTATE,
    SATURATION,
    TOP,
    WIDTH,
)

COLOUR_OPERATIONS = (BRIGHTNESS, CONTRAST, SATURATION, HUE)
_ERASED_GREY = 128
_CPU_CHUNK_VALUES = 2**17  # A chunk that stays in the cache is twice as fast.


def render(images: Tensor, views: Tensor, side: int, operations: Sequence[int] = ()) -> Tensor:
    """(N, S, S, 3) uint8 and (N, columns) views → (N, side, side, 3) uint8.

    `operations` names the views' columns to apply after the crop, in order.
    """
    if images.is_cuda:
        return _render(images, views, side, operations)
    chunk = max(1, _CPU_CHUNK_VALUES // images[0].numel())
    pieces = zip(images.split(chunk), views.split(chunk), strict=True)
    return torch.cat([_render(*piece, side, operations) for piece in pieces])


def rectangle_masks(corners: Tensor, side: int) -> Tensor:
    """(N, 4) x0, y0, x1, y1 in fractions → (N, side, side): whether a pixel's centre is inside."""
    centres = (torch.arange(side, device=corners.device) + 0.5) / side
    columns, rows = ((corners[:, :2, None] <= centres) & (centres < corners[:, 2:, None])).unbind(1)
    return rows[:, :, None] & columns[:, None]


def _render(images: Tensor, views: Tensor, side: int, operations: Sequence[int]) -> Tensor:
    pixels = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    starts, extents = views[:, LEFT : TOP + 1], views[:, WIDTH : HEIGHT + 1]
    columns, rows = _resampling(starts, extents, pixels.shape[2], side).unbind(dim=1)
    pixels = _filter(pixels, rows, columns)
    for operation in operations:
        amount = views[:, operation, None, None, None]
        if operation == BRIGHTNESS:
            pixels = pixels.mul_(amount).clamp_(max=255)
        elif operation in (CONTRAST, SATURATION):
            grey = _grey(pixels)
            grey = grey.mean(dim=(2, 3), keepdim=True) if operation == CONTRAST else grey
            pixels = pixels.sub_(grey).mul_(amount).add_(grey).clamp_(0, 255)
        elif operation == HUE:
            pixels = _turn_hue(pixels, amount)
        elif operation == GREY:
            pixels = pixels.lerp_(_grey(pixels), amount)
        elif operation == BLUR:
            kernel = _gaussian(views[:, BLUR], side)
            pixels = _filter(pixels, kernel, kernel)
        elif operation == ROTATE:
            pixels = _rotate(pixels, views[:, ROTATE, None, None])
        elif operation == ERASE:
            pixels.masked_fill_(rectangle_masks(views[:, ERASE:], side)[:, None], _ERASED_GREY)
    rounded = pixels.add_(0.5).clamp_(0, 255).permute(0, 2, 3, 1)
    return rounded.to(torch.uint8, memory_format=torch.contiguous_format)


def _filter(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply a separable filter as two matrix products, with (N, outputs, inputs) weights."""
    narrowed = torch.bmm(pixels.flatten(1, 2), columns.mT).unflatten(1, (3, -1))
    return torch.matmul(rows[:, None], narrowed)


def _resampling(start: Tensor, extent: Tensor, inputs: int, outputs: int) -> Tensor:
    """Antialiased bilinear weights within each window. What lies off the image is black."""
    start, extent = (inputs * each[..., None, None] for each in (start, extent))
    sources = torch.arange(0.5, inputs, device=start.device)
    centres = start + extent * torch.arange(0.5, outputs, device=start.device)[:, None] / outputs
    length = extent.abs()
    radius = (length / outputs).clamp(min=1)
    weights = (radius - (sources - centres).abs_()).clamp_(min=0)
    weights *= (sources - start.add(extent, alpha=0.5)).abs() <= (length / 2).clamp(min=0.5)
    is_on_image = (centres > 0) & (centres < inputs)
    return weights.mul_(is_on_image / weights.sum(dim=-1, keepdim=True).clamp(min=1e-6))


def _rotate(pixels: Tensor, radians: Tensor) -> Tensor:
    """Turn square images anticlockwise about their centres, which leaves black corners."""
    side, cos, sin = pixels.shape[2], radians.cos(), radians.sin()
    x = (2 * torch.arange(side, device=pixels.device) + 1) / side - 1
    y = x[:, None]
    sources = torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)
    return F.grid_sample(pixels, sources, align_corners=False)


def _gaussian(sigma: Tensor, side: int) -> Tensor:
    places = torch.arange(side, device=sigma.device)
    distances = (places[:, None] - places) / sigma[:, None, None].clamp(min=0.01)
    return (-0.5 * distances.square()).clamp_(min=-40).softmax(dim=2)


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    return torch.mul(red, 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turn_hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Shift the hue through HSV, counted in sixths of a turn, without branches."""
    red, green, blue = pixels.split(1, dim=1)
    high, low = pixels.amax(dim=1, keepdim=True), pixels.amin(dim=1, keepdim=True)
    chroma = high - low
    # First the distance from red around the colour hexagon, then its direction.
    from_red = (chroma - red).add_(green).add_(blue).sub_(low).div_(chroma + 1e-6)
    hue = from_red.copysign_(green - blue).add_(turns, alpha=6)
    apart = torch.sub(hue, torch.arange(0, 6, 2, device=pixels.device)[:, None, None]).div_(6)
    apart = apart.sub_(apart.round()).abs_()  # in turns, from each channel's own hue
    return low.addcmul(apart.mul_(-6).add_(2).clamp_(0, 1), chroma)
