"""Choosing the settings that were left null, to suit the data and the run's length."""

import math
from collections.abc import Mapping
from typing import Any

from halfstep.config.models import Defaults, DetectorOnBackbone, OnBackbone
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.config.validation import S, validate
from halfstep.errors import InputError


def model_defaults(config: TrainConfig) -> Defaults:
    return config.model.on_generated_data if config.data.is_generated else config.model.on_own_data


def resolve_backbone(config: TrainConfig, inherited: Mapping[str, Any]) -> None:
    """`inherited` holds the model settings of the run that supplies the initial weights."""
    model, usual = config.model, model_defaults(config)
    if not isinstance(model, OnBackbone):
        return
    defaults = {"backbone": usual.backbone, "width": 64 if config.weights else usual.width}
    if isinstance(model, DetectorOnBackbone):
        defaults |= {"stem": "standard", "norm": "frozen" if config.weights else "live"}
    defaults |= {
        key: inherited[key]
        for key in (*defaults, "stem", "version")
        if inherited.get(key) and hasattr(model, key)
    }
    config.model = with_defaults(model, defaults)


def with_defaults(section: S, defaults: Mapping[str, Any]) -> S:
    """A copy whose null keys are taken from `defaults`."""
    tree = section.model_dump()
    missing = {key: value for key, value in defaults.items() if tree[key] in (None, "fit")}
    return validate(tree | missing, type(section))


def resolve_recipe(config: TrainConfig, train_images: int, processes: int = 1) -> None:
    defaults = model_defaults(config)
    # A small dataset learns sooner from many small updates.
    doublings = (train_images >= 2_000) + (train_images >= 10_000)
    config.batch_size = config.batch_size or defaults.batch_size << doublings
    config.epochs = config.epochs or defaults.epochs
    config.accumulation.steps = config.accumulation.steps or 1
    _resolve_optimizer(config, processes)
    _resolve_durations(config, math.ceil(train_images / config.batch_size))


def _resolve_optimizer(config: TrainConfig, processes: int) -> None:
    optimizer = config.optimizer
    base = optimizer.base or config.model.optimizer if optimizer.is_sam else optimizer.name
    defaults = {
        "base": base,
        "lr": getattr(config.model.lr, base)
        * (config.model.lr.fine_tuning if config.weights else 1),
        "weight_decay": {"sgd": 0.0005, "adamw": 0.05}[base],
        "perturbations": processes * chosen(config.accumulation.steps)
        if optimizer.perturb == "micro_batch"
        else 1,
    }
    config.optimizer = with_defaults(optimizer, defaults)
    if (count := chosen(config.optimizer.perturbations)) > 1 and count % processes:
        raise InputError(
            f"optimizer.perturbations={count}: cannot be shared among {processes} processes. Use a "
            "number of processes that divides it, or change it, which changes SAM's algorithm."
        )


def _resolve_durations(config: TrainConfig, steps_per_epoch: int) -> None:
    epochs = chosen(config.epochs)
    steps = epochs * steps_per_epoch
    if config.schedule.warmup_steps is None:
        config.schedule.warmup_steps = min(max(steps // 20, min(10, steps // 4)), 1_000)
    if config.freeze.warmup_steps is None:
        config.freeze.warmup_steps = min(config.schedule.warmup_steps, 100)
    if config.freeze.name == "gradual" and config.freeze.until_epoch is None:
        config.freeze.until_epoch = epochs / 2
    if config.ema.horizon_steps is None:
        config.ema.horizon_steps = min(max(steps // 20, 2), 10_000)
    if config.model.norm_momentum is None:
        # The statistics must forget their start, and follow the weights, well within the run.
        config.model.norm_momentum = round(min(max(40 / steps, 0.03), 0.2), 3)
    if config.evaluate_every_epochs is None:
        config.evaluate_every_epochs = max(1, min(epochs // 20, 1_000 // steps_per_epoch))
    if config.log_every_steps is None:
        config.log_every_steps = min(max(steps // 1_000, 1), 50)
