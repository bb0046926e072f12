"""`halfstep compare DIR...`: runs side by side, as a table, a CSV file, curves and HParams."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from halfstep.config.tools import CompareConfig
from halfstep.config.validation import flatten
from halfstep.engine.checkpoint.run_files import make_report_folder, read_summary
from halfstep.engine.logging.metrics_log import read_rows, write_hyperparameters
from halfstep.errors import InputError
from halfstep.files import write_csv
from halfstep.terminal import table
from halfstep.visualization.charts import never_failing
from halfstep.visualization.curves import draw_overlaid_curves

log = logging.getLogger(__name__)

# These say where a run was kept, or follow from its data and its length.
_UNTELLING = re.compile(
    r"run_dir|resume|stop_after|workers|log_every_steps|evaluate_every_epochs|.*\.(cfg_text|cache"
    r"|warmup_steps|horizon_steps|norm_momentum|anchors|anchor_sizes)"
)
_FOLLOW_THE_MODEL = ("optimizer", "data", "ema", "evaluate_at_start")


def compare(config: CompareConfig, folders: Sequence[str]) -> int:
    runs: dict[Path, None] = {}
    for text in folders:
        folder = Path(text).expanduser()
        found = (
            [folder]
            if (folder / "config.yaml").exists()
            else [f.parent for f in sorted(folder.glob("*/config.yaml"))]
        )
        if not found:
            raise InputError(f"{text}: holds no run. Name runs' folders, or a sweep's.")
        runs |= dict.fromkeys(found)
    write_comparison(
        _differing_settings(list(runs)), make_report_folder(config.run_dir, "compare"), {}
    )
    return 0


def write_comparison(
    settings: Mapping[Path, Mapping[str, Any]],
    out: Path,
    statuses: Mapping[Path, str],
    *,
    in_runs: bool = False,
) -> None:
    """`in_runs` puts each run's HParams beside its own curves, rather than in `out`."""
    summaries = {run: read_summary(run) for run in settings}
    keys = list(dict.fromkeys(key for each in settings.values() for key in each))
    metrics = list(
        dict.fromkeys(name for each in summaries.values() for name in each.get("metrics", {}))
    )
    figures = {**dict.fromkeys(metrics, 3), "images_per_second": 1, "peak_memory_gib": 2}
    names = _short_names(list(settings))
    rows = [["run", *keys, "status", *figures]]
    for run, summary in summaries.items():
        values = summary | summary.get("metrics", {})
        rows.append(
            [
                names[run],
                *(str(settings[run].get(key, "")) for key in keys),
                statuses.get(run) or str(summary.get("status", "not started")),
                *(
                    f"{values[name]:.{digits}f}" if name in values else ""
                    for name, digits in figures.items()
                ),
            ]
        )
        if summary.get("metrics"):
            folder = run / "tensorboard" if in_runs else out / "tensorboard" / names[run]
            scores = {f"final/{name}": values[name] for name in figures if name in values}
            write_hyperparameters(
                folder,
                {key: str(settings[run].get(key, "")) for key in keys} or {"run": names[run]},
                scores,
            )

    write_csv(out / "results.csv", rows)
    with never_failing("the curves"):
        draw_overlaid_curves({names[run]: read_rows(run) for run in settings}, out / "curves.png")
    log.info(
        f"{table(rows, left_aligned=len(keys) + 2)}\n"
        f"Wrote results.csv, curves.png and TensorBoard's HParams to {out}"
    )


def _differing_settings(runs: list[Path]) -> dict[Path, dict[str, Any]]:
    configs = {}
    for run in runs:
        try:
            configs[run] = dict(flatten(yaml.safe_load((run / "config.yaml").read_bytes())))
        except (OSError, yaml.YAMLError, AttributeError):
            raise InputError(
                f"{run / 'config.yaml'}: is not a run's config. Leave that folder out."
            ) from None

    def differs(key: str) -> bool:
        """Among runs that agree on the choice which sets this key's default."""
        section = key.partition(".")[0]
        deciders = {f"{section}.name", "model.name" if section in _FOLLOW_THE_MODEL else ""} - {key}
        is_named = key.endswith(".name") or key == "data.root"
        values: dict[str, set[str]] = {}
        for config in configs.values():
            group = "" if is_named else repr([config.get(decider) for decider in deciders])
            values.setdefault(group, set()).add(repr(config.get(key)))
        return any(len(each) > 1 for each in values.values())

    keys = dict.fromkeys(key for config in configs.values() for key in config)
    telling = [key for key in keys if not _UNTELLING.fullmatch(key) and differs(key)]
    return {
        run: {key.removesuffix(".name"): config.get(key, "") for key in telling}
        for run, config in configs.items()
    }


def _short_names(runs: list[Path]) -> dict[Path, str]:
    names = [run.resolve().name for run in runs]
    return {
        run: name if names.count(name) == 1 else f"{name} ({at + 1})"
        for at, (run, name) in enumerate(zip(runs, names, strict=True))
    }
