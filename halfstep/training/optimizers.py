"""Turning the `optimizer` and `schedule` keys into the engine's objects."""

import inspect
from contextlib import suppress
from functools import partial

from halfstep.config import optimizers
from halfstep.config.resolve import ResolvedConfig, ResolvedOwnOptimizer
from halfstep.config.targets import bind, instantiate
from halfstep.engine.contract import Model
from halfstep.engine.freezing import Freezer
from halfstep.engine.optimizer import Optimizer, OptimizerSettings
from halfstep.engine.own_optimizer import OwnOptimizer
from halfstep.engine.param_groups import GroupRule, group_weights
from halfstep.engine.sam import Sam
from halfstep.engine.schedule import AnySchedule, OwnSchedule, Schedule


def build_optimizer(
    config: ResolvedConfig, model: Model, freezer: Freezer, total_steps: int
) -> Optimizer:
    keys, schedule = config.optimizer, _build_schedule(config, total_steps)
    rules = [
        GroupRule(each.parts, each.lr / keys.lr if each.lr else each.lr_factor, each.weight_decay)
        for each in keys.groups
    ]
    groups = group_weights(model, freezer, rules, keys.layer_decay, decay_all=keys.decay_all)
    if isinstance(keys, ResolvedOwnOptimizer):
        factory = partial(instantiate, "optimizer", keys.constructor())
        return OwnOptimizer(model, factory, keys.lr, schedule, freezer, groups, config.seed)
    numbers = {"lr", "weight_decay", "momentum", "nesterov", "beta2", "eps"}
    settings = OptimizerSettings(keys.base, **keys.model_dump(include=numbers))
    return Optimizer(model, settings, schedule, freezer, groups)


def build_sam(config: ResolvedConfig, model: Model) -> Sam | None:
    keys = config.optimizer
    if not keys.is_sam or keys.rho is None:
        return None
    return Sam(model, keys.rho, keys.name == "asam", keys.perturbations)


def _build_schedule(config: ResolvedConfig, total_steps: int) -> AnySchedule:
    keys = config.schedule
    if isinstance(keys, optimizers.BuiltInSchedule):
        return Schedule(total_steps=total_steps, **keys.model_dump())
    function, warmup_steps = bind("schedule", keys), keys.warmup_steps
    if warmup_steps is not None:
        with suppress(TypeError, ValueError):  # A function that takes the key does its own warm-up.
            inspect.signature(function).bind_partial(warmup_steps=warmup_steps)
            function, warmup_steps = partial(function, warmup_steps=warmup_steps), 0
    schedule = OwnSchedule(function, total_steps, warmup_steps or 0)
    for step in (0, total_steps - 1):  # Most mistakes show at one end, and before the run starts.
        schedule.factor(step)
    return schedule
