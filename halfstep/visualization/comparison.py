"""Runs side by side, as a table, a CSV file, curves and TensorBoard's HParams."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.logging.metrics_log import read_rows, write_hyperparameters
from halfstep.files import write_csv
from halfstep.terminal import table
from halfstep.visualization.charts import never_failing
from halfstep.visualization.curves import draw_overlaid_curves

log = logging.getLogger(__name__)


def write_comparison(
    settings: Mapping[Path, Mapping[str, Any]],
    out: Path,
    statuses: Mapping[Path, str],
    *,
    in_runs: bool = False,
) -> None:
    """`settings` gives each run's columns. `in_runs` writes HParams into each run's own folder."""
    summaries = {run: read_summary(run) for run in settings}
    keys = list(dict.fromkeys(key for each in settings.values() for key in each))
    figures = {name: 3 for each in summaries.values() for name in each.get("metrics", {})}
    figures |= {"images_per_second": 1, "peak_memory_gib": 2}  # name → decimal places
    names = _short_names(list(settings))
    rows = [["run", *keys, "status", *figures]]
    for run, summary in summaries.items():
        values = summary | summary.get("metrics", {})
        columns = {key: str(settings[run].get(key, "")) for key in keys}
        status = statuses.get(run) or str(summary.get("status", "not started"))
        cells = [f"{values[name]:.{n}f}" if name in values else "" for name, n in figures.items()]
        rows.append([names[run], *columns.values(), status, *cells])
        if summary.get("metrics"):
            folder = run / "tensorboard" if in_runs else out / "tensorboard" / names[run]
            scores = {f"final/{name}": values[name] for name in figures if name in values}
            write_hyperparameters(folder, columns or {"run": names[run]}, scores)

    write_csv(out / "results.csv", rows)
    with never_failing("the curves"):
        draw_overlaid_curves({names[run]: read_rows(run) for run in settings}, out / "curves.png")
    log.info(
        f"{table(rows, left_aligned=len(keys) + 2)}\n"
        f"Wrote results.csv, curves.png and TensorBoard's HParams to {out}"
    )


def _short_names(runs: list[Path]) -> dict[Path, str]:
    names = [run.resolve().name for run in runs]
    return {
        run: name if names.count(name) == 1 else f"{name} ({at + 1})"
        for at, (run, name) in enumerate(zip(runs, names, strict=True))
    }
