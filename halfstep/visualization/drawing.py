"""Drawing labels on images, and laying images out in sheets."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from halfstep.terminal import printable

_GOLDEN_TURN = 0.618  # keeps any number of neighbouring classes apart in hue
_SHORTEST_LONG_SIDE = 480  # Smaller images are enlarged, or labels would cover them.
_MAX_TEXT = 40
_GAP = 4

Rectangle = tuple[float, float, float, float]


class Label(NamedTuple):
    name: str
    number: int  # the class's, which decides the colour
    box: Sequence[float] | None = None  # None labels the whole image
    score: float | None = None


def class_colour(number: int) -> tuple[int, ...]:
    """Light, so that black text shows on it."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.6, 1)
    )


def draw_labels(
    image: Image.Image, labels: Sequence[Label], long_side: int | None = None
) -> Image.Image:
    """A copy with each box outlined. Its text goes where it hides least, small boxes above all."""
    zoom = (long_side or max(_SHORTEST_LONG_SIDE, *image.size)) / max(image.size)
    image = image.resize((max(1, round(zoom * image.width)), max(1, round(zoom * image.height))))
    draw, font = ImageDraw.Draw(image), _font(max(11, max(image.size) // 55))
    thickness = max(2, max(image.size) // 320)
    boxes = [_scaled(label.box or (0, 0, 0, 0), zoom) for label in labels]
    for label, box in zip(labels, boxes, strict=True):
        if label.box:  # A dark edge keeps a light colour visible on a light image.
            draw.rectangle((box[0] - 1, box[1] - 1, box[2] + 1, box[3] + 1), outline="black")
            draw.rectangle(box, outline=class_colour(label.number), width=thickness)

    taken: list[Rectangle] = []
    for label, (x0, y0, x1, y1) in zip(labels, boxes, strict=True):
        text = printable(label.name)[:_MAX_TEXT] + (
            "" if label.score is None else f" {label.score:.2f}"
        )
        width, height = font.getlength(text) + 4, font.size + 3
        corners = [(x0, y0 - height), (x0, y0), (x0, y1), (x1 - width, y1 - height), (x1, y0)]
        corners = corners if label.box else [(0, height * len(taken))]
        places = [_inside(x, y, width, height, image.size) for x, y in corners]
        place = min(
            places, key=lambda at: sum(_hidden_share(other, at) for other in (*boxes, *taken))
        )
        taken.append(place)
        draw.rectangle(place, fill=class_colour(label.number))
        draw.text((place[0] + 2, place[1]), text, fill="black", font=font)
    return image


def sheet(images: Sequence[Image.Image], columns: int, captions: Sequence[str] = ()) -> Image.Image:
    font = _font(12)
    width = max(image.width for image in images) + _GAP
    height = max(image.height for image in images) + _GAP + (18 if captions else 0)
    columns = min(columns, len(images))
    page = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(images) / columns) * height + _GAP), "white"
    )
    draw = ImageDraw.Draw(page)
    for place, image in enumerate(images):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        if captions:
            text = printable(captions[place])
            while font.getlength(text) > width - _GAP and len(text) > 1:
                text = text[:-2] + "…"
            draw.text((left, top + 1), text, fill="black", font=font)
        page.paste(image, (left, top + (18 if captions else 0)))
    return page


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which covers far more scripts than Pillow's own."""
    spec = find_spec("matplotlib")
    assert spec
    assert spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _scaled(box: Sequence[float], zoom: float) -> Rectangle:
    x0, y0, x1, y1 = (zoom * corner for corner in box)
    return x0, y0, max(x0, x1), max(y0, y1)


def _inside(x: float, y: float, width: float, height: float, size: tuple[int, int]) -> Rectangle:
    x, y = max(0, min(x, size[0] - width)), max(0, min(y, size[1] - height))
    return x, y, x + width, y + height


def _hidden_share(box: Rectangle, cover: Rectangle) -> float:
    across, down = (min(box[at + 2], cover[at + 2]) - max(box[at], cover[at]) for at in (0, 1))
    return max(0, across) * max(0, down) / max(1, (box[2] - box[0]) * (box[3] - box[1]))
