"""What a run says as it starts."""

import math

from halfstep.commands.workload import Workload
from halfstep.config.schema import OptimizerSettings, TrainConfig
from halfstep.config.section import chosen
from halfstep.engine.device import describe_device
from halfstep.engine.progress import Plan
from halfstep.engine.update import Updater

_MAX_CLASSES_NAMED = 12
_LABEL_WIDTH = 11


def describe_start(config: TrainConfig, workload: Workload, updater: Updater, plan: Plan) -> str:
    parameters = sum(weight.numel() for weight in workload.model.parameters())
    classes = workload.facts["classes"]
    named = ", ".join(classes[:_MAX_CLASSES_NAMED]) + ", ..." * (len(classes) > _MAX_CLASSES_NAMED)
    averaging = f"; EMA over {config.ema.horizon_steps:,} steps" if config.ema.enabled else ""
    rows = {
        "model": f"{_describe_model(config)}, {parameters:,} parameters",
        "weights": "",  # The workload fills this in.
        "device": f"{describe_device(updater.device)}, {config.workers} loader workers"
        + ", compiled" * bool(config.compile),
        "precision": _describe_precision(config, updater),
        **workload.summary,
        "classes": f"{len(classes)}: {named}" if classes else "",
        "batch": _describe_batch(
            chosen(config.batch_size),
            chosen(config.accumulation.steps),
            updater.processes.world_size,
        )
        + ", split further if memory runs out" * config.accumulation.auto,
        "length": f"{config.epochs:,} epochs × {plan.steps_per_epoch:,} steps "
        f"= {plan.total_steps:,} steps",
        "optimizer": f"{_describe_optimizer(config.optimizer)} at {config.optimizer.lr:g}, "
        f"{config.schedule.name} after {config.schedule.warmup_steps:,} warm-up steps{averaging}",
        "run folder": chosen(config.run_dir),
    }
    return "\n".join(
        f"{label:<{_LABEL_WIDTH}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH)
        for label, text in rows.items()
        if text
    )


def _describe_model(config: TrainConfig) -> str:
    model, text = config.model, str(config.model.name)
    if backbone := getattr(model, "backbone", None):
        text += f" on {backbone}"
        if (
            config.data.is_generated
            and model.on_own_data.backbone != backbone == model.on_generated_data.backbone
        ):
            text += f" (smaller for the generated data; {model.on_own_data.backbone} on yours)"
    if getattr(model, "width", 64) != 64:
        text += f", width {getattr(model, 'width', None)}"
    if getattr(model, "stem", None) == "small":
        text += ", small-image stem"
    if norm := getattr(model, "norm", None):
        text += f", {norm} batch norm"
    return text


def _describe_optimizer(optimizer: OptimizerSettings) -> str:
    if not optimizer.is_sam:
        return optimizer.name
    unit = optimizer.perturb.replace("_", "-")
    return f"{optimizer.name} (rho {optimizer.rho:g}, once a {unit}) over {optimizer.base}"


def _describe_precision(config: TrainConfig, updater: Updater) -> str:
    precision = updater.precision
    text: str = precision.name
    if updater.loss_scale:
        text += f", loss scale {updater.loss_scale.value:g}"
    if precision.is_half and config.precision.keep_fp32:
        text += f", with {', '.join(config.precision.keep_fp32)} in fp32"
    if config.precision.tf32 and precision.device.type == "cuda":
        text += ", TF32 convolutions" if precision.tf32 else ", TF32 off because of keep_fp32"
    if precision.is_emulated:
        text += f" (real {precision.name} rounding around this CPU's fp32 kernels)"
    return text


def _describe_batch(batch_size: int, steps: int, processes: int) -> str:
    steps = min(steps, math.ceil(batch_size / processes))
    small, large = batch_size // (steps * processes), math.ceil(batch_size / (steps * processes))
    size = f"{small}" if small == large else f"{small} or {large}"
    shared = f"{processes} processes × " * (processes > 1)
    return (
        f"{batch_size} images an update = {shared}{steps} micro-batch{'es' * (steps > 1)} × {size}"
    )
