"""What a run says as it starts and as it ends."""

import math
import shlex
import shutil
import sys
from pathlib import Path

from halfstep.commands.workload import Workload
from halfstep.config.schema import OptimizerSettings, TrainConfig
from halfstep.config.section import chosen
from halfstep.engine.device import describe_device
from halfstep.engine.progress import Plan, Progress
from halfstep.engine.reporter import format_metrics
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.update import Updater
from halfstep.terminal import argument

_MOST_CLASSES_NAMED = 12
_LABEL_WIDTH = 11


def describe_start(config: TrainConfig, workload: Workload, updater: Updater, plan: Plan) -> str:
    parameters = sum(weight.numel() for weight in workload.model.parameters())
    classes = workload.facts["classes"]
    named = ", ".join(classes[:_MOST_CLASSES_NAMED]) + ", ..." * (
        len(classes) > _MOST_CLASSES_NAMED
    )
    averaging = f"; EMA over {config.ema.horizon_steps:,} steps" if config.ema.enabled else ""
    rows = {
        "model": f"{_describe_model(config)}, {parameters:,} parameters",
        "weights": "",  # The workload fills this in.
        "device": f"{describe_device(updater.device)}, {config.workers} loader workers"
        + ", compiled" * config.compile,
        "precision": _describe_precision(updater),
        **workload.summary,
        "classes": f"{len(classes)}: {named}" if classes else "",
        "batch": _describe_batch(chosen(config.batch_size), chosen(config.accumulation.steps))
        + ", split further if memory runs out" * config.accumulation.auto,
        "length": f"{config.epochs:,} epochs × {plan.steps_per_epoch:,} steps "
        f"= {plan.total_steps:,} steps",
        "optimizer": f"{_describe_optimizer(config.optimizer)} at {config.optimizer.lr:g}, {config.schedule.name} "
        f"after {config.schedule.warmup_steps:,} warm-up steps{averaging}",
        "run folder": chosen(config.run_dir),
    }
    return "\n".join(
        f"{label:<{_LABEL_WIDTH}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH)
        for label, text in rows.items()
        if text
    )


def describe_end(folder: RunFolder, plan: Plan, progress: Progress, workload: Workload) -> str:
    is_finished = plan.is_finished(progress)
    state = "Finished" if is_finished else "Stopped"
    lines = [f"{state} at step {progress.step:,} of {plan.total_steps:,}."]
    if progress.best_step is not None:
        lines[0] += (
            f" Best, at step {progress.best_step:,}: {format_metrics(progress.best_metrics)}"
        )
    if progress.skipped_updates:
        lines.append(f"{progress.skipped_updates:,} updates were skipped; train.log says why.")

    commands = []
    if not folder.checkpoints.files():
        lines.append("No checkpoint was written.")
    elif is_finished:
        source = argument("source", workload.sample_image or "YOUR_IMAGES")
        weights = argument("weights", folder.path)
        if workload.can_predict:
            commands.append(f"{_program('halfstep')} predict {weights} {source}")
        else:
            commands.append(
                f"{_program('halfstep')} train model=classifier freeze=backbone {weights}"
            )
        commands.append(
            f"{resume_command(folder)} epochs={2 * plan.total_steps // plan.steps_per_epoch}"
        )
    else:
        commands.append(resume_command(folder))
    commands.append(
        f"{_program('tensorboard')} {argument('--logdir', folder.path / 'tensorboard')}"
    )
    return "\n".join([*lines, "Next:", *(f"  {command}" for command in commands)])


def resume_command(folder: RunFolder) -> str:
    return f"{_program('halfstep')} train {argument('resume', folder.path)}"


def _program(name: str) -> str:
    """A command that works when pasted, whether or not this environment is activated."""
    beside_python = Path(sys.executable).with_name(name)
    if not beside_python.exists():
        module = "tensorboard.main" if name == "tensorboard" else name
        return f"{shlex.quote(sys.executable)} -m {module}"
    if shutil.which(name) == str(beside_python):
        return name
    is_below = beside_python.is_relative_to(Path.cwd())
    return shlex.quote(str(beside_python.relative_to(Path.cwd()) if is_below else beside_python))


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


def _describe_precision(updater: Updater) -> str:
    precision = updater.precision
    text: str = precision.name
    if updater.loss_scale:
        text += f", loss scale {updater.loss_scale.value:g}"
    if precision.is_emulated:
        text += f" (real {precision.name} rounding around this CPU's fp32 kernels)"
    return text


def _describe_batch(batch_size: int, steps: int) -> str:
    steps = min(steps, batch_size)
    small, large = batch_size // steps, math.ceil(batch_size / steps)
    size = f"{small}" if small == large else f"{small} or {large}"
    return f"{batch_size} images an update = {steps} micro-batch{'es' * (steps > 1)} × {size}"
