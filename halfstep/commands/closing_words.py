"""What a run says as it ends or fails, with commands that work when pasted."""

import shlex
import shutil
import sys
from pathlib import Path

from halfstep.commands.workload import Workload
from halfstep.config.models import OwnSettings
from halfstep.config.request import FIT_MODEL
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.config.validation import flatten
from halfstep.engine.checkpoint.run_folder import RunFolder
from halfstep.engine.logging.reporter import format_metrics
from halfstep.engine.progress import Plan, Progress
from halfstep.terminal import argument

_MAX_IMAGES_NAMED = 32
_KEYS_TO_AUDIT = (
    "model.cfg",
    "model.backbone",
    "data.root",
    "data.images",
    "data.annotations",
    "weights",
    "image_size",
    "batch_size",
    "seed",
)


def describe_end(
    config: TrainConfig, folder: RunFolder, plan: Plan, progress: Progress, workload: Workload
) -> str:
    is_finished = plan.is_finished(progress)
    state = "Finished" if is_finished else "Stopped"
    lines = [f"{state} at step {progress.step:,} of {plan.total_steps:,}."]
    if progress.best_step is not None:
        lines[0] += (
            f" Best, at step {progress.best_step:,}: {format_metrics(progress.best_metrics)}"
        )
    if progress.skipped_updates:
        lines.append(f"Skipped updates: {progress.skipped_updates:,}. train.log says why.")
    if (folder.path / "report.html").exists():
        lines.append(f"Report: {folder.path / 'report.html'}")

    commands = []
    if not folder.checkpoints.files():
        lines.append("No checkpoint was written.")
    elif not is_finished:
        commands.append(resume_command(config, folder))
    elif workload.dataset:
        weights = argument("weights", folder.path)
        source = argument("source", workload.dataset.val.images.path(0) or "YOUR_IMAGES")
        use = (
            f"predict {weights} {source}"
            if workload.can_predict
            else f"train model=classifier freeze=backbone {weights}"
        )
        commands += [
            _command(config, use),
            f"{resume_command(config, folder)} epochs={2 * chosen(config.epochs)}",
        ]
    commands.append(
        f"{_program('tensorboard')} {argument('--logdir', folder.path / 'tensorboard')}"
    )
    return "\n".join([*lines, "Next:", *(f"  {command}" for command in commands)])


def resume_command(config: TrainConfig, folder: RunFolder) -> str:
    if config.model.name == FIT_MODEL:
        return f"halfstep.fit(model, training, validation, {f'resume={folder.path}'!r})"
    return _command(config, f"train {argument('resume', folder.path)}")


def explain_non_finite(
    config: TrainConfig, folder: RunFolder, workload: Workload, step: int
) -> str:
    """For a run whose update up to `step` failed."""
    dataset, indices = workload.dataset, workload.order.whole_batch(step - 1).tolist()
    names = [
        str((dataset and dataset.train.images.path(at)) or f"number {at}")
        for at in indices[:_MAX_IMAGES_NAMED]
    ]
    batch = f"The last batch held {', '.join(names)}{', ...' * (len(indices) > len(names))}."
    if dataset is None:
        return f"{batch}\nTry precision.keep_fp32, another precision, or a lower optimizer.lr."
    if folder.checkpoints.files():
        keys = [argument("weights", folder.path)]
    else:
        settings = dict(flatten(config.model_dump()))
        keys = [argument(key, settings[key]) for key in _KEYS_TO_AUDIT if settings.get(key)]
        keys += [] if isinstance(config.model, OwnSettings) else [f"model={config.model.name}"]
    return (
        f"{batch}\nFor the cause and a remedy, run: {_command(config, ' '.join(['audit', *keys]))}"
    )


def _command(config: TrainConfig, arguments: str) -> str:
    """A checkpoint never names code, so a user's own model is named again."""
    own = f" {argument('model', config.model.name)}" * isinstance(config.model, OwnSettings)
    return f"{_program('halfstep')} {arguments}{own}"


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
