"""The keys of `halfstep predict`."""

from halfstep.config.arguments import parse_values
from halfstep.config.schema import PrecisionChoice
from halfstep.config.section import Count, Device, Fraction, Section, Text
from halfstep.config.validation import validate


class PredictConfig(Section):
    weights: Text
    """A run folder or a checkpoint."""
    source: Text
    """An image, a folder of images, or a quoted pattern such as 'photos/*.jpg'."""
    min_score: Fraction = 0.25
    """Leave out predictions that score less."""
    run_dir: Text | None = None
    """The folder for the results. Null: a new one under outputs/."""
    draw: bool = True
    """Also save each image with its predictions drawn on it."""
    batch_size: Count = 8
    """Images at a time."""
    precision: PrecisionChoice = "auto"
    """auto, fp32, fp16 or bf16."""
    device: Device = "auto"
    """auto, cpu, cuda or cuda:N."""


def read_predict_config(typed: dict[str, str]) -> PredictConfig:
    return validate(parse_values(typed, PredictConfig), PredictConfig)
