"""Running a sweep's jobs, each in a process of its own."""

import logging
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from halfstep.children import POLL_SECONDS, exit_status, start_child
from halfstep.config.sweeps import Job, Sweep
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.signals import StopRequest
from halfstep.errors import InputError

log = logging.getLogger(__name__)

_LOG_TAIL_LINES = 6


@dataclass
class _Running:
    job: Job
    folder: Path
    child: "subprocess.Popen[bytes]"


def job_slots(plan: Sweep) -> list[dict[str, str]]:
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


def run_jobs(
    jobs: list[Job], root: Path, slots: list[dict[str, str]], stop: StopRequest
) -> list[Job]:
    """Returns the jobs that failed."""
    waiting, failed = list(jobs), []
    running: dict[int, _Running] = {}
    while running or (waiting and not stop.signal):
        free = [slot for slot in range(len(slots)) if slot not in running]
        if waiting and free and not stop.signal:
            job = waiting.pop(0)
            is_done = read_summary(job.folder_in(root)).get("status") == "finished"
            log.info(
                f"Job {len(jobs) - len(waiting)} of {len(jobs)}: "
                f"{job.title}{', already finished' if is_done else ''}"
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
    typed = job.typed | {"resume": "auto", "run_dir": str(folder)}
    arguments = ["train", *(f"{key}={text}" for key, text in typed.items())]
    (folder / "output.log").unlink(missing_ok=True)
    if not is_quiet:
        return _Running(job, folder, start_child(arguments, environment))
    with (folder / "output.log").open("wb") as output:
        return _Running(job, folder, start_child(arguments, environment, output))


def _tail(folder: Path) -> str:
    file = folder / "output.log"
    lines = file.read_text(errors="replace").splitlines() if file.exists() else []
    return "".join(f"\n  {line}" for line in lines[-_LOG_TAIL_LINES:])


def run_trial(root: Path, job: Job) -> float:
    """Run one job for a Hydra plugin, and return its best score; NaN if it failed."""
    with StopRequest() as stop:
        run_jobs([job], root, [{}], stop)
    if stop.signal:
        raise KeyboardInterrupt
    summary = read_summary(job.folder_in(root))
    scores = summary.get("best_metrics") or summary.get("metrics") or {}
    return float(next(iter(scores.values()), "nan"))
