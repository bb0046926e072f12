"""`halfstep train`: prepare a run, then hand it to the engine's loop."""

import logging
import os
from contextlib import ExitStack

from halfstep.commands.assembly import build_plan, build_updater
from halfstep.commands.families import prepare_workload
from halfstep.commands.run import Run
from halfstep.commands.starting import Start, check_same_data, claim_folder, find_start
from halfstep.commands.summary import describe_start
from halfstep.commands.workload import Workload
from halfstep.config.request import TrainRequest
from halfstep.config.schema import TrainConfig
from halfstep.engine.device import choose_device, set_up
from halfstep.engine.precision import choose_precision
from halfstep.engine.progress import Progress
from halfstep.errors import InputError
from halfstep.terminal import logging_to

log = logging.getLogger(__name__)

_MOST_WORKERS = 8


def train(request: TrainRequest) -> int:
    """Returns the exit status."""
    with ExitStack() as held:
        run = _prepare(request, held)
        return run.train() if run else 0


def _prepare(request: TrainRequest, held: ExitStack) -> Run | None:
    """None where nothing is left to do. The checkpoint is let go on return, to free its memory."""
    start = find_start(request, held)
    if start is None or _is_over(start):
        return None
    config, resumed = start.config, start.checkpoint
    _set_up_hardware(config)
    workload = prepare_workload(config, resumed)
    _choose_workers(config, workload)
    plan = build_plan(config, workload.order.steps_per_epoch)
    progress = Progress(**resumed["progress"]) if resumed else Progress()
    if resumed and not check_same_data(resumed["data"], workload.facts, config):
        log.warning("The dataset has changed, so the best score starts afresh.")
        progress.forget_best()
    if progress.step > plan.total_steps:
        raise InputError(
            f"epochs={config.epochs}: ends at step {plan.total_steps:,}, but the run is already at "
            f"{progress.step:,}. Give more epochs."
        )
    updater = build_updater(config, workload.model, plan, resumed)

    folder = start.folder or claim_folder(config, held)
    if not start.folder:
        progress.forget_best()  # best.pt stays in the folder that this run branches off.
    config.run_dir = str(folder.path)
    held.enter_context(logging_to(folder.log_file()))
    log.info("\n".join([describe_start(config, workload, updater, plan), *start.messages]))
    for note in workload.notes:
        log.warning(note)
    if not resumed and not config.weights and any(updater.freezer.release_steps().values()):
        log.warning("The frozen weights are random, since no weights= was given.")
    return Run(config, folder, workload, updater, plan, progress)


def _is_over(start: Start) -> bool:
    """Decided from the checkpoint alone, so that repeating a finished command is cheap."""
    config, checkpoint = start.config, start.checkpoint
    if not checkpoint or not start.folder:
        return False
    step, summary = checkpoint["step"], start.folder.read_summary()
    # A run killed between its last save and its summary still has that summary to write.
    if summary.get("step") != step:
        return False
    if summary.get("status") == "finished" and config.epochs == checkpoint["config"]["epochs"]:
        log.info(
            f"{start.folder.path} has already finished, at step {step:,}. To train on, give more "
            f"than its epochs={config.epochs}."
        )
        return True
    return False


def _set_up_hardware(config: TrainConfig) -> None:
    device = choose_device(config.device)
    config.device = str(device)
    config.precision.name = choose_precision(config.precision.name, device)
    set_up(device, deterministic=config.deterministic)


def _choose_workers(config: TrainConfig, workload: Workload) -> None:
    if config.workers is None:
        # On a CPU, workers would only take cores from the model.
        are_useful = workload.needs_workers and config.device != "cpu"
        config.workers = min(_MOST_WORKERS, (os.cpu_count() or 1) - 1) if are_useful else 0
