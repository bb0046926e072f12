"""Handing a sweep to Hydra's launcher and sweeper plugins."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from halfstep.config.groups import hydra_search_path
from halfstep.config.sweeps import Job, Sweep, make_job
from halfstep.errors import RunError


def run_with_hydra(sweep: Sweep, root: Path, run_job: Callable[[Job], float]) -> list[Job]:
    """Let Hydra's sweeper choose the jobs and its launcher place them. Returns the jobs it ran."""
    import hydra

    records = root / ".hydra"
    overrides = [
        *sweep.hydra_overrides,
        *hydra_search_path(),
        f"hydra.sweep.dir='{records}'",
        "hydra.job.chdir=false",
    ]
    task = partial(_hydra_task, sweep.fixed, run_job, records)
    earlier, sys.argv = sys.argv, ["halfstep", "--multirun", *overrides]
    try:
        hydra.main("pkg://halfstep.conf", "config", "1.3")(lambda _config: task())()
    except SystemExit:
        raise RunError("Hydra stopped the sweep, and says why above.") from None
    finally:
        sys.argv = earlier
    recorded = (json.loads(file.read_text()) for file in sorted(records.glob("*.json")))
    return sweep.jobs or [make_job(sweep.fixed, swept) for swept in recorded]


def _hydra_task(fixed: dict[str, str], run_job: Callable[[Job], float], records: Path) -> float:
    from hydra.core.hydra_config import HydraConfig

    pairs = (override.lstrip("+").partition("=") for override in HydraConfig.get().overrides.task)
    job = make_job(fixed, {key: text for key, _, text in pairs})
    (records / f"{job.folder_in(records.parent).name}.json").write_text(json.dumps(job.swept))
    return run_job(job)
