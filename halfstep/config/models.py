"""The `model` keys."""

from typing import Annotated, Literal

from pydantic import Field

from halfstep.config.section import Count, Fraction, ImageSize, Positive, Section


class LearningRates(Section):
    sgd: Positive
    """The model's peak learning rate under SGD."""
    adamw: Positive
    """The model's peak learning rate under AdamW."""


class Defaults(Section):
    """Kept apart for the built-in data and for a user's, so that neither leaks into the other."""

    image_size: ImageSize
    """The model's default image_size on such data."""
    batch_size: Count
    """Its default batch_size: doubled from 2,000 images, and again from 10,000."""
    epochs: Count
    """Its default epochs."""


class ModelBase(Section):
    lr: LearningRates
    on_own_data: Defaults
    on_generated_data: Defaults
    norm_momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    """Batch norm's momentum. Null: from 0.2 in a short run down to 0.03 in a long one."""


class DetectorBase(ModelBase):
    nms_iou: Fraction = 0.5
    """Of two detections of a class that overlap by more than this, the weaker is dropped."""
    max_detections: Count = 100
    """The most detections an image."""


class YoloSettings(DetectorBase):
    name: Literal["yolov3", "yolov3_tiny", "yolov3_spp"]
    """Set by the group."""
    anchors: list[tuple[Positive, Positive]] | None = None
    """YOLO: [[width, height], ...] in pixels at image_size, smallest first. Null: fitted."""


ModelSettings = YoloSettings
