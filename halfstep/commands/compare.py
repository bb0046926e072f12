"""`halfstep compare DIR...`: runs side by side, as a table, a CSV file, curves and HParams."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from halfstep.config.tools import CompareConfig
from halfstep.config.validation import flatten
from halfstep.engine.checkpoint.run_files import make_report_folder
from halfstep.errors import InputError
from halfstep.files import user_path
from halfstep.visualization.comparison import write_comparison

# These say where a run was kept, or follow from its data and its length.
_UNINFORMATIVE = re.compile(
    r"run_dir|resume|stop_after|workers|log_every_steps|evaluate_every_epochs|.*\.(cfg_text|cache"
    r"|warmup_steps|horizon_steps|norm_momentum|anchors|anchor_sizes)"
)
_FOLLOW_THE_MODEL = ("optimizer", "data", "ema", "evaluate_at_start")


def compare(config: CompareConfig, folders: Sequence[str]) -> int:
    runs: dict[Path, None] = {}
    for text in folders:
        folder = user_path(text)
        found = list(folder.glob("config.yaml")) or sorted(folder.glob("*/config.yaml"))
        if not found:
            raise InputError(f"{text}: holds no run. Name runs' folders, or a sweep's.")
        runs |= dict.fromkeys(file.parent for file in found)
    settings = _differing_settings(list(runs))
    write_comparison(settings, make_report_folder(config.run_dir, "compare"), {})
    return 0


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
        """Whether the key differs among runs that chose the same groups to set its default."""
        section = key.partition(".")[0]
        deciders = {f"{section}.name", "model.name" if section in _FOLLOW_THE_MODEL else ""} - {key}
        is_named = key.endswith(".name") or key == "data.root"
        values: dict[str, set[str]] = {}
        for config in configs.values():
            group = "" if is_named else repr([config.get(decider) for decider in deciders])
            values.setdefault(group, set()).add(repr(config.get(key)))
        return any(len(each) > 1 for each in values.values())

    keys = dict.fromkeys(key for config in configs.values() for key in config)
    shown = [key for key in keys if not _UNINFORMATIVE.fullmatch(key) and differs(key)]
    return {
        run: {key.removesuffix(".name"): config.get(key, "") for key in shown}
        for run, config in configs.items()
    }
