"""Saving images and videos with their predictions drawn on them."""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from halfstep.data.image_files import read_image
from halfstep.inference.sources import Sample
from halfstep.inference.video import Frame, write_video
from halfstep.tasks.base import LoadedModel, Prediction
from halfstep.visualization.drawing import Label, draw_labels


class Drawn(ExitStack):
    """A video stays open until the next one starts, or the block ends."""

    def __init__(self, loaded: LoadedModel[Any], folder: Path) -> None:
        super().__init__()
        self._classes, self._pixel_range = loaded.classes, loaded.config.data.pixel_range
        self._folder = folder

    def add(self, sample: Sample, found: list[Prediction]) -> None:
        labels = [Label(name, self._classes.index(name), box, score) for name, score, box in found]
        if isinstance(sample.content, Frame):
            self._add_frame(sample.name, sample.content, labels)
            return
        target = self._target(sample.name, (".jpg", ".jpeg", ".png"))
        encoded = io.BytesIO()  # Given a file, Pillow would not notice a write that was cut short.
        kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
        image = read_image(sample.content, None, self._pixel_range)
        draw_labels(image, labels).save(encoded, kind, quality=90)
        target.write_bytes(encoded.getvalue())

    def _add_frame(self, name: str, frame: Frame, labels: list[Label]) -> None:
        if frame.number == 0:
            self.close()
            self._video = self.enter_context(write_video(self._target(name, (".mp4",)), frame))
        image = draw_labels(frame.image, labels, long_side=max(frame.image.size))
        self._video.write(frame._replace(image=image))

    def _target(self, name: str, suffixes: tuple[str, ...]) -> Path:
        """A name with none of the suffixes gets the first one added."""
        target = self._folder / (name if name.lower().endswith(suffixes) else name + suffixes[0])
        target.parent.mkdir(parents=True, exist_ok=True)
        return target
