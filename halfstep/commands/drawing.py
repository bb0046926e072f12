"""Drawing predictions on an image."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from halfstep.terminal import printable

_GOLDEN_TURN = 0.618  # keeps any number of neighbouring classes apart in hue
_SHORTEST_LONG_SIDE = 480  # Smaller images are enlarged, or labels would cover them.


def draw_predictions(
    image: Image.Image, predictions: Sequence[Mapping[str, Any]], classes: Sequence[str]
) -> Image.Image:
    """A copy with each box outlined, and its label above it where there is room."""
    zoom = max(1.0, _SHORTEST_LONG_SIDE / max(image.size))
    image = image.resize((round(zoom * image.width), round(zoom * image.height)))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(max(12, max(image.size) // 55))
    for prediction in reversed(predictions):  # The best comes last, on top.
        hue = classes.index(prediction["label"]) * _GOLDEN_TURN % 1
        colour = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.6, 1))
        x0, y0, x1, y1 = (zoom * corner for corner in prediction["box"])
        draw.rectangle((x0, y0, x1, y1), outline=colour, width=max(2, max(image.size) // 320))
        text = f"{printable(prediction['label'])} {prediction['score']:.2f}"
        _, _, width, height = draw.textbbox((2, 2), text, font)
        left, top = max(0, min(x0, image.width - width - 2)), max(0, y0 - height - 2)
        draw.rectangle((left, top, left + width + 2, top + height + 2), fill=colour)
        draw.text((left + 2, top + 1), text, fill="black", font=font)
    return image
