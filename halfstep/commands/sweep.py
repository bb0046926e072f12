"""`halfstep train -m`: each job has its own process and folder, so that a repeat resumes."""

import logging
import os
import subprocess
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from halfstep.children import POLL_SECONDS, exit_status, start_child
from halfstep.commands.compare import write_comparison
from halfstep.config.sweeps import Job, Sweep, run_with_hydra
from halfstep.engine.checkpoint.run_files import make_output_folder, read_summary
from halfstep.engine.signals import StopRequest, refuse_on_windows
from halfstep.errors import InputError, RunError
from halfstep.terminal import argument

log = logging.getLogger(__name__)

_LOG_TAIL_LINES = 6


@dataclass
class _Running:
    job: Job
    folder: Path
    child: "subprocess.Popen[bytes]"


def sweep(plan: Sweep) -> int:
    refuse_on_windows("A sweep (-m)", "Run its jobs one by one")
    if plan.run_dir and (Path(plan.run_dir).expanduser() / "config.yaml").exists():
        raise InputError(
            f"run_dir={plan.run_dir}: holds one run. A sweep needs a folder for its jobs."
        )
    root = make_output_folder(plan.run_dir, "sweep").resolve()
    if plan.hydra_overrides:
        jobs, signal = run_with_hydra(plan, root, partial(_metric_of, root)), None
        failed = [
            job
            for job in jobs
            if read_summary(job.folder_in(root)).get("status") not in ("finished", "stopped")
        ]
    else:
        with StopRequest() as stop:
            jobs, failed = plan.jobs, _run_jobs(plan.jobs, root, _slots(plan), stop)
        signal = stop.signal

    folders = {job.folder_in(root): job for job in jobs}
    statuses = {job.folder_in(root): "failed" for job in failed}
    write_comparison(
        {folder: job.swept for folder, job in folders.items()}, root, statuses, in_runs=True
    )
    if signal or failed:
        log.info(f"To continue, repeat the command with {argument('run_dir', root)}")
    if signal:
        return 128 + signal
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(job.title for job in failed)}."
        )
    return 0


def _slots(plan: Sweep) -> list[dict[str, str]]:
    """The environment of each job that may run at once: its own GPUs, where there are any."""
    if plan.parallel == 1:
        return [{}]
    import torch  # Only here, since it is slow to import.

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    each = max(job.devices for job in plan.jobs)
    if not torch.cuda.device_count() or all(job.typed.get("device") == "cpu" for job in plan.jobs):
        return [{}] * plan.parallel
    if plan.parallel * each > len(gpus):
        raise InputError(
            f"parallel={plan.parallel}: needs {plan.parallel * each} GPUs, and there are "
            f"{len(gpus)}."
        )
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpus[at * each :][:each])} for at in range(plan.parallel)
    ]


def _run_jobs(
    jobs: list[Job], root: Path, slots: list[dict[str, str]], stop: StopRequest
) -> list[Job]:
    """Returns those that failed."""
    waiting, failed = list(jobs), []
    running: dict[int, _Running] = {}
    while running or (waiting and not stop.signal):
        free = [slot for slot in range(len(slots)) if slot not in running]
        if waiting and free and not stop.signal:
            job = waiting.pop(0)
            is_done = read_summary(job.folder_in(root)).get("status") == "finished"
            log.info(
                f"Job {len(jobs) - len(waiting)} of {len(jobs)}: "
                f"{job.title}{', already finished' * is_done}"
            )
            if not is_done:
                running[free[0]] = _start(job, root, slots[free[0]], is_quiet=len(slots) > 1)
            continue
        for slot, each in list(running.items()):
            if stop.signal:  # SIGTERM, since repeating it is harmless and a second SIGINT is not.
                each.child.terminate()
            if each.child.poll() is not None:
                del running[slot]
                if (status := exit_status(each.child)) and not stop.signal:
                    failed.append(each.job)
                    log.warning(
                        f"The job {each.job.title} failed, with exit status "
                        f"{status}.{_tail(each.folder)}"
                    )
        time.sleep(POLL_SECONDS)
    return failed


def _start(job: Job, root: Path, environment: dict[str, str], *, is_quiet: bool) -> _Running:
    folder = job.folder_in(root)
    folder.mkdir(exist_ok=True)
    arguments = [
        "train",
        *(f"{key}={text}" for key, text in job.typed.items()),
        "resume=auto",
        f"run_dir={folder}",
    ]
    (folder / "output.log").unlink(missing_ok=True)
    if not is_quiet:
        return _Running(job, folder, start_child(arguments, environment))
    with (folder / "output.log").open("wb") as output:
        return _Running(job, folder, start_child(arguments, environment, output))


def _tail(folder: Path) -> str:
    file = folder / "output.log"
    lines = (
        file.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:] if file.exists() else []
    )
    return "".join(f"\n  {line}" for line in lines)


def _metric_of(root: Path, job: Job) -> float:
    """Run one job for a Hydra plugin, and return its best score; NaN if it failed."""
    with StopRequest() as stop:
        _run_jobs([job], root, [{}], stop)
    if stop.signal:
        raise KeyboardInterrupt
    summary = read_summary(job.folder_in(root))
    return float(
        next(iter((summary.get("best_metrics") or summary.get("metrics") or {}).values()), "nan")
    )
