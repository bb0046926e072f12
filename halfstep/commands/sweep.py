"""`halfstep train -m`: each job has its own process and folder, so that a repeat resumes."""

import logging
from functools import partial

from halfstep.config.hydra_plugins import run_with_hydra
from halfstep.config.sweeps import Sweep
from halfstep.engine.checkpoint.run_files import make_output_folder, read_summary
from halfstep.engine.signals import StopRequest, refuse_on_windows
from halfstep.errors import InputError, RunError
from halfstep.files import user_path
from halfstep.streams import stdout
from halfstep.terminal import argument
from halfstep.training.sweep_jobs import job_slots, run_jobs, run_trial
from halfstep.visualization.comparison import write_comparison

log = logging.getLogger(__name__)


@stdout.never_blocking()
def sweep(plan: Sweep) -> int:
    refuse_on_windows("A sweep (-m)", "Run its jobs one by one")
    if plan.run_dir and (user_path(plan.run_dir) / "config.yaml").exists():
        raise InputError(
            f"run_dir={plan.run_dir}: holds one run. A sweep needs a folder for its jobs."
        )
    root = make_output_folder(plan.run_dir, "sweep").resolve()
    if plan.hydra_overrides:
        jobs, signal = run_with_hydra(plan, root, partial(run_trial, root)), None
        ended = ((job, read_summary(job.folder_in(root)).get("status")) for job in jobs)
        failed = [job for job, status in ended if status not in ("finished", "stopped")]
    else:
        with StopRequest() as stop:
            jobs, failed = plan.jobs, run_jobs(plan.jobs, root, job_slots(plan), stop)
        signal = stop.signal

    statuses = {job.folder_in(root): "failed" for job in failed}
    write_comparison({job.folder_in(root): job.swept for job in jobs}, root, statuses, in_runs=True)
    if signal or failed:
        log.info(f"To continue, repeat the command with {argument('run_dir', root)}")
    if signal:
        return 128 + signal
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(job.title for job in failed)}."
        )
    return 0
