"""`halfstep train`: prepare a run, then hand it to the engine's loop."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack

from halfstep.commands.assembly import build_plan, build_updater
from halfstep.commands.families import prepare_workload
from halfstep.commands.launch import check_launch, launch
from halfstep.commands.opening_words import describe_start
from halfstep.commands.run import Ending, Run
from halfstep.commands.starting import Start, check_same_data, claim_folder, find_start
from halfstep.commands.workload import Workload
from halfstep.config.request import TrainRequest
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.engine.checkpoint.format import Checkpoint
from halfstep.engine.checkpoint.run_files import make_output_folder
from halfstep.engine.checkpoint.run_folder import RunFolder
from halfstep.engine.device import choose_device, own_device_name, set_up_device, usable_cores
from halfstep.engine.distributed.processes import Processes, is_launched, process_group
from halfstep.engine.precision import choose_precision
from halfstep.engine.progress import Plan, Progress
from halfstep.errors import InputError
from halfstep.terminal import logging_to

log = logging.getLogger(__name__)

Prepare = Callable[[TrainConfig, Checkpoint | None, Processes], Workload]

_MAX_WORKERS = 8
_MIN_STEPS_TO_COMPILE = 20_000  # an estimate of where minutes of compiling are repaid


def train(request: TrainRequest) -> int:
    """Returns the exit status."""
    return carry_out(request, prepare_workload).status


def carry_out(request: TrainRequest, prepare: Prepare) -> Ending:
    with process_group() as processes, ExitStack() as held:
        start = processes.run_on_main(lambda: find_start(request, held))
        if start.is_over:
            return Ending(0, start.folder.path if start.folder else None)
        if start.config.devices > 1 and not is_launched():
            held.close()
            return _hand_over(request, start)
        run = _prepare(_share_batch(start, request, processes), prepare, processes, held)
        del start  # and with it the checkpoint's memory
        return run.train()


def set_up_hardware(config: TrainConfig) -> None:
    device = choose_device(own_device_name(config.device))
    config.device = str(device)  # The main process's is saved, and is the first of the GPUs.
    config.precision.name = choose_precision(config.precision.name, device)
    set_up_device(device, deterministic=config.deterministic)


def _hand_over(request: TrainRequest, start: Start) -> Ending:
    """To one process a device, which start again from what was typed."""
    config = start.config
    check_launch(config.devices, config.device)  # before a folder is made
    folder = (
        start.folder.path if start.folder else make_output_folder(config.run_dir, config.model.name)
    )
    status = launch(
        ["train", *request.arguments, f"run_dir={folder}"], config.devices, config.device
    )
    return Ending(status, folder)


def _share_batch(start: Start, request: TrainRequest, processes: Processes) -> Start:
    """On another number of processes, a resumed run keeps its micro-batches' size if it can."""
    before = (start.checkpoint or {}).get("processes", processes.world_size)
    if before == processes.world_size:
        return start
    accumulation = start.config.accumulation
    if accumulation.auto or not request.typed.keys() & {"accumulation", "accumulation.steps"}:
        accumulation.steps = math.ceil(chosen(accumulation.steps) * before / processes.world_size)
    message = f"Changed: devices={processes.world_size} (was {before}), with the same batch"
    return start._replace(messages=(*start.messages, message))


def _prepare(start: Start, prepare: Prepare, processes: Processes, held: ExitStack) -> Run:
    config, resumed = start.config, start.checkpoint

    def build() -> tuple[Workload, Plan, Progress]:
        set_up_hardware(config)
        workload = prepare(config, resumed, processes)
        plan = build_plan(config, workload.order)
        _choose_speed_settings(config, workload, plan)
        return workload, plan, _progress_so_far(start, workload, plan)

    workload, plan, progress = processes.run_on_all(build)
    updater = processes.run_on_all(
        lambda: build_updater(config, workload.model, plan, resumed, processes)
    )
    folder: RunFolder = start.folder or processes.run_on_main(lambda: claim_folder(config, held))
    config.run_dir = str(folder.path)
    if processes.is_main:
        held.enter_context(logging_to(folder.log_file()))

    log.info("\n".join([describe_start(config, workload, updater, plan), *start.messages]))
    for note in workload.notes:
        log.warning(note)
    has_frozen_weights = any(updater.freezer.unfreeze_steps().values())
    if has_frozen_weights and workload.summary.get("weights") == "random":
        log.warning("The frozen weights are random, since no weights= was given.")
    return Run(config, folder, workload, updater, plan, progress)


def _progress_so_far(start: Start, workload: Workload, plan: Plan) -> Progress:
    if start.checkpoint is None:
        return Progress()
    progress = Progress(**start.checkpoint["progress"])
    if not check_same_data(start.checkpoint["data"], workload.facts, start.config):
        log.warning("The dataset has changed, so the best score starts afresh.")
        progress.forget_best()
    if not start.folder:
        progress.forget_best()  # best.pt stays in the folder that this run branches off.
    if progress.step > plan.total_steps:
        raise InputError(
            f"epochs={start.config.epochs}: ends at step {plan.total_steps:,}, but the run is "
            f"already at {progress.step:,}. Give more epochs."
        )
    return progress


def _choose_speed_settings(config: TrainConfig, workload: Workload, plan: Plan) -> None:
    is_on_gpu = config.device != "cpu"
    if config.workers is None:
        # On a CPU, workers would only take cores from the model.
        cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", config.devices))
        config.workers = (
            min(_MAX_WORKERS, max(0, cores - 1)) if is_on_gpu and workload.needs_workers else 0
        )
    if config.compile == "auto":
        config.compile = (
            is_on_gpu and workload.has_static_shapes and plan.total_steps >= _MIN_STEPS_TO_COMPILE
        )
