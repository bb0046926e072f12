"""The `data` keys."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from halfstep.config.section import Fraction, Section, Text

_Images = Annotated[int, Field(ge=1, le=10**6)]
UpToHalf = Annotated[float, Field(ge=0, le=0.5)]


class Generated(Section):
    train_images: _Images = 400
    """Training images in the built-in, generated data."""
    val_images: _Images = 100
    """Validation images in the built-in, generated data."""


class Augment(Section):
    flip: Fraction = 0
    """The probability of a left-right flip."""
    flip_vertical: Fraction = 0
    """The probability of an upside-down flip."""
    shift: UpToHalf = 0
    """Images are shifted by up to this fraction of their size."""
    brightness: Fraction = 0
    """Brightness is multiplied by 1 ± up to this."""
    contrast: Fraction = 0
    """Contrast is multiplied by 1 ± up to this."""
    saturation: Fraction = 0
    """Saturation is multiplied by 1 ± up to this."""
    hue: UpToHalf = 0
    """Hue is shifted by up to this fraction of the colour wheel."""


class DetectionAugment(Augment):
    scale: Annotated[float, Field(ge=0, le=3)] = 0
    """Detection: images grow or shrink by a factor of up to 1 + this."""
    mosaic: Fraction = 0
    """Detection: the probability of joining an image with three others."""


class DataBase(Section):
    root: Text | None = None
    """The dataset's folder, or its YAML, .data or COCO file. Null: the built-in, generated data."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction held out for validation from a dataset that has no validation split."""
    cache: bool | None = None
    """Keep the resized images in memory. Null: if they fit data.cache_gib."""
    cache_gib: Annotated[float, Field(ge=0)] = 4
    """The memory budget for resized images."""
    skip_bad: bool = False
    """Leave out, and count, images whose file or labels are broken, instead of stopping."""
    accept_changes: bool = False
    """Resume although the dataset's content has changed. It applies to that one resume."""
    generated: Generated = Generated()


class DetectionData(DataBase):
    name: Literal["detection"]
    """Set by the group."""
    images: Text | None = None
    """The images' folder, when it lies apart from the labels."""
    annotations: Text | None = None
    """The labels' folder or COCO file, when it lies apart from the images."""
    format: Literal["auto", "voc", "coco", "yolo"] = "auto"
    """Which labels to read, where a folder holds several kinds."""
    names: Text | None = None
    """A file of class names, one a line, for YOLO labels. Null: found in the dataset."""
    resize: Literal["letterbox", "stretch"] | None = "letterbox"
    """letterbox keeps each image's aspect and pads it; stretch does not. Null: a cfg's, or pad."""
    augment: DetectionAugment = DetectionAugment()

    @model_validator(mode="after")
    def _images_need_annotations(self) -> Self:
        if not self.root and bool(self.images) != bool(self.annotations):
            raise ValueError("give both data.images and data.annotations, or data.root")
        return self

    @property
    def is_generated(self) -> bool:
        return not (self.root or self.annotations)


class ImageAugment(Augment):
    min_area: Annotated[float, Field(gt=0, le=1)] = 1
    """Classifier, MoCo: the smallest fraction of the area that a random resized crop keeps."""
    jitter: Fraction = 0
    """Classifier, MoCo: the probability of applying the colour jitter."""
    grey: Fraction = 0
    """Classifier, MoCo: the probability of turning grey."""
    blur: Fraction | None = None
    """Classifier, MoCo: the probability of a blur. Null: 0.5 for MoCo v2 over 64 px, else 0."""


class ImageData(DataBase):
    name: Literal["images", "cifar10", "cifar100", "fashion_mnist"]
    centre_crop: Annotated[float, Field(gt=0, le=1)] | None = None
    """Classifier, MoCo: evaluation's centre crop fraction. Null: 1 up to 64 px, else 0.875."""
    augment: ImageAugment = ImageAugment()

    @property
    def is_generated(self) -> bool:
        return self.name == "images" and not self.root


DataSettings = Annotated[DetectionData | ImageData, Field(discriminator="name")]
