"""The `data` keys."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from halfstep.config.section import Count, Fraction, NonNegative, Section, Text

UpToHalf = Annotated[float, Field(ge=0, le=0.5)]


class Generated(Section):
    train_images: Count = 400
    """Training images in the built-in, generated data."""
    val_images: Count = 100
    """Validation images in it."""


class DetectionAugment(Section):
    flip: Fraction = 0
    """The chance of a left-right flip."""
    flip_vertical: Fraction = 0
    """The chance of an upside-down flip."""
    scale: Annotated[float, Field(ge=0, le=3)] = 0
    """Images grow or shrink by a factor of up to 1 + this."""
    shift: UpToHalf = 0
    """Images move by up to this share of the canvas."""
    mosaic: Fraction = 0
    """The chance of joining an image with three others."""
    brightness: Fraction = 0
    """Brightness is multiplied by 1 ± up to this."""
    contrast: Fraction = 0
    """Contrast is multiplied by 1 ± up to this."""
    saturation: Fraction = 0
    """Saturation is multiplied by 1 ± up to this."""
    hue: UpToHalf = 0
    """Hue turns by up to this share of the colour wheel."""


class DataBase(Section):
    root: Text | None = None
    """The dataset's folder. Null: the built-in, generated data."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share held out from a dataset that has no validation split."""
    cache: bool | None = None
    """Keep the resized images in memory. Null: if they fit data.cache_gib."""
    cache_gib: NonNegative = 4
    """The memory budget for resized images."""
    accept_changes: bool = False
    """Resume although the dataset's content has changed. Holds for one resume."""
    generated: Generated = Generated()


class DetectionData(DataBase):
    name: Literal["detection"]
    """Set by the group."""
    images: Text | None = None
    """The images' folder, when it lies apart from the labels."""
    annotations: Text | None = None
    """The labels' folder, when it lies apart from the images."""
    resize: Literal["letterbox", "stretch"] = "letterbox"
    """Keep each image's aspect and pad it, or stretch it to a square."""
    augment: DetectionAugment = DetectionAugment()

    @model_validator(mode="after")
    def _halves_come_together(self) -> Self:
        if not self.root and bool(self.images) != bool(self.annotations):
            raise ValueError("give both data.images and data.annotations, or data.root")
        return self

    @property
    def is_generated(self) -> bool:
        return not (self.root or self.annotations)


DataSettings = DetectionData
