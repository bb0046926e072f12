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
    """(N, H, W, 3) uint8 and (N, columns) views → (N, side, side, 3) uint8.

    `operations` names the views' columns to apply after the crop, in order.
    """
    chunk = len(images) if images.is_cuda else max(1, _CPU_CHUNK_VALUES // images[0].numel())
    pieces = zip(images.split(chunk), views.split(chunk), strict=True)
    return torch.cat([_render(*piece, side, operations) for piece in pieces])


def rectangle_masks(corners: Tensor, side: int) -> Tensor:
    """(N, 4) x0, y0, x1, y1 in fractions → (N, side, side): whether a pixel's centre is inside."""
    centres = (torch.arange(side, device=corners.device) + 0.5) / side
    columns, rows = ((corners[:, :2, None] <= centres) & (centres < corners[:, 2:, None])).unbind(1)
    return rows[:, :, None] & columns[:, None]


def _render(images: Tensor, views: Tensor, side: int, operations: Sequence[int]) -> Tensor:
    pixels = images.permute(0, 3, 1, 2).contiguous().float()
    rows = _resampling(views[:, TOP], views[:, HEIGHT], pixels.shape[2], side)
    columns = _resampling(views[:, LEFT], views[:, WIDTH], pixels.shape[3], side)
    pixels = _filter(pixels, rows, columns)
    for operation in operations:
        amount = views[:, operation, None, None, None]
        if operation == BRIGHTNESS:
            pixels = pixels.mul_(amount).clamp_(max=255)
        elif operation in (CONTRAST, SATURATION):
            grey = _grey(pixels)
            grey = grey.mean(dim=(2, 3), keepdim=True) if operation == CONTRAST else grey
            pixels = pixels.mul_(amount).add_(grey * (1 - amount)).clamp_(0, 255)
        elif operation == HUE:
            pixels = _turn_hue(pixels, amount)
        elif operation == GREY:
            grey = _grey(pixels)
            pixels = pixels.mul_(1 - amount).add_(grey.mul_(amount))
        elif operation == BLUR:
            kernel = _gaussian(views[:, BLUR], side)
            pixels = _filter(pixels, kernel, kernel)
        elif operation == ROTATE:
            pixels = _rotate(pixels, views[:, ROTATE, None, None])
        elif operation == ERASE:
            pixels.masked_fill_(rectangle_masks(views[:, ERASE:], side)[:, None], _ERASED_GREY)
    return pixels.add_(0.5).clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def _filter(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply a separable filter as two matrix products, with (N, outputs, inputs) weights."""
    narrowed = torch.bmm(pixels.flatten(1, 2), columns.mT).unflatten(1, (3, -1))
    return torch.matmul(rows[:, None], narrowed)


def _resampling(start: Tensor, extent: Tensor, inputs: int, outputs: int) -> Tensor:
    """Antialiased bilinear weights within each window. What lies off the image is black."""
    start, extent = (inputs * each[:, None, None] for each in (start, extent))
    sources = torch.arange(inputs, device=start.device) + 0.5
    centres = start + extent * (torch.arange(outputs, device=start.device)[:, None] + 0.5) / outputs
    radius = (extent.abs() / outputs).clamp(min=1)
    weights = (radius - (sources - centres).abs_()).clamp_(min=0)
    weights *= (sources - (start + extent / 2)).abs() <= (extent.abs() / 2).clamp(min=0.5)
    is_on_image = (centres > 0) & (centres < inputs)
    return weights.mul_(is_on_image / weights.sum(dim=2, keepdim=True).clamp(min=1e-6))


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
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    # First the distance from red around the colour hexagon, then its direction.
    from_red = ((high - red) + (green - low) + (blue - low)).div_(chroma + 1e-6)
    hue = from_red.copysign_(green - blue).add_(6 * turns)
    apart = torch.sub(hue, 2 * torch.arange(3, device=pixels.device)[:, None, None]).div_(6)
    apart = apart.sub_(apart.round()).abs_()  # in turns, from each channel's own hue
    return apart.mul_(-6).add_(2).clamp_(0, 1).mul_(chroma).add_(low)
