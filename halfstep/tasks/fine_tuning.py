"""The defaults that differ on a backbone's published weights. docs/fine-tuning.md has the trials.

They fill in only what the user left to be chosen, and are saved with the run.
"""

from typing import Any

import torch

from halfstep.config.models import ClassifierSettings, YoloSettings
from halfstep.config.resolve import run_length, total_steps
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_defaults, with_values
from halfstep.engine.checkpoint.weight_sources import Weights

_SHORT_RUN_STEPS = 1_000  # Below this, a model mostly lacks updates.
_SHORT_RUN_MIN_AREA = 0.7
_YOLO_HEAD_LR_FACTOR = 2
_USUAL_KERNEL_RMS, _MAX_BACKBONE_LR_FACTOR = 0.07, 3


def resolve_fine_tuning(
    config: TrainConfig, weights: Weights | None, train_images: int
) -> TrainConfig:
    model = config.model
    if not weights or weights.checkpoint or not getattr(model, "backbone", None):
        return config
    is_short = total_steps(config, train_images) < _SHORT_RUN_STEPS
    if isinstance(model, YoloSettings):
        parts, factor = ["neck", "head"], _YOLO_HEAD_LR_FACTOR
        short: dict[str, Any] = {"batch_size": max(1, run_length(config, train_images)[1] // 2)}
    elif isinstance(model, ClassifierSettings):
        parts, factor = ["backbone"], _backbone_lr_factor(weights)
        short = {"data.augment.min_area": _SHORT_RUN_MIN_AREA}
    else:
        return config
    if factor > 1 and _leaves_rates_to_us(config):
        config = with_values(config, {"optimizer.groups": [{"parts": parts, "lr_factor": factor}]})
    return with_defaults(config, short if is_short else {})


def _backbone_lr_factor(weights: Weights) -> int:
    """AdamW's step ignores a weight's size, so large kernels need a higher rate to move at all.

    timm's resnet18.a1_in1k has a root mean square of 0.21, eight times a fresh one's.
    """
    kernels = [each.float() for each in weights.tensors.values() if each.dim() > 1]
    squares = sum((each.square().sum() for each in kernels), torch.zeros(()))
    rms = (squares / sum(each.numel() for each in kernels)).sqrt().nan_to_num(0)
    return round(min(rms.item() / _USUAL_KERNEL_RMS, _MAX_BACKBONE_LR_FACTOR))


def _leaves_rates_to_us(config: TrainConfig) -> bool:
    optimizer, freeze = config.optimizer, config.freeze
    factors = [stage.lr_factor for stage in freeze.stages] + [freeze.lr_factor != 1]
    is_set = optimizer.lr or optimizer.groups or optimizer.layer_decay or any(factors)
    return optimizer.name == "adamw" and not is_set
