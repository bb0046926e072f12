"""Choosing the columns that tell runs apart, from their config.yaml files."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from halfstep.config.recipe import Recipe, is_neutral, latest_recipe, read_starts
from halfstep.config.validation import flatten
from halfstep.errors import InputError

Settings = dict[Path, dict[str, Any]]  # each run's dotted keys

# These say where a run was kept, or follow from its data and its length.
_UNINFORMATIVE = re.compile(
    r"run_dir|resume|stop_after|workers|log_every_steps|evaluate_every_epochs|notes|.*\.(cfg_text"
    r"|cache|warmup_steps|horizon_steps|norm_momentum|anchors|anchor_sizes)"
)
_FOLLOW_THE_MODEL = ("optimizer", "data", "ema", "evaluate_at_start")
_FITTED = ("model.anchors", "model.anchor_sizes")  # to the data, and so they may follow the seed


def differing_settings(runs: list[Path]) -> Settings:
    configs = {run: _read_config(run) for run in runs}

    def differs(key: str) -> bool:
        """Whether the key differs among runs that chose the same groups to set its default."""
        section = key.partition(".")[0]
        deciders = {f"{section}.name", "model.name" if section in _FOLLOW_THE_MODEL else ""} - {key}
        if key.endswith(".name") or key == "data.root":
            deciders = set()
        return _differs(key, configs, lambda run: repr([configs[run].get(x) for x in deciders]))

    shown = [key for key in _keys(configs) if not _UNINFORMATIVE.fullmatch(key) and differs(key)]
    columns = {run: {_heading(key): configs[run].get(key, "") for key in shown} for run in runs}
    return _told_apart(columns, configs)


def swept_settings(swept: Mapping[Path, Mapping[str, str]]) -> Settings:
    """A job that another sweep made takes its value of a swept key from its config."""
    configs = {}
    for run in swept:
        with suppress(InputError):  # It has not started.
            configs[run] = _read_config(run)

    def value(run: Path, key: str) -> Any:
        config, choices = configs.get(run, {}), _recipe(run).choices
        return swept[run].get(key, choices.get(key, config.get(key, config.get(f"{key}.name", ""))))

    columns = {run: {key: value(run, key) for key in _keys(swept)} for run in swept}
    return _told_apart(columns, configs)


def _told_apart(columns: Settings, configs: Settings) -> Settings:
    """Add columns until two rows that look alike, or differ only in `seed`, really do."""

    def others(run: Path) -> str:
        return repr([str(value) for key, value in columns[run].items() if key != "seed"])

    # The keys that the user set come first, since the rest may follow from them.
    recipes = [_recipe(run) for run in configs]
    for key in sorted(_keys(configs), key=lambda key: not any(x.is_users(key) for x in recipes)):
        if not is_neutral(key) and _differs(key, configs, others):
            for run, row in columns.items():
                row.setdefault(_heading(key), configs.get(run, {}).get(key, ""))
    return columns


def _read_config(run: Path) -> dict[str, Any]:
    try:
        config = dict(flatten(yaml.safe_load((run / "config.yaml").read_bytes())))
    except (OSError, yaml.YAMLError, AttributeError):
        raise InputError(
            f"{run / 'config.yaml'}: is not a run's config. Leave that folder out."
        ) from None
    # A key such as weights=outputs/moco/${seed} is one setting, whatever the seed.
    recipe = _recipe(run)
    fitted = [key for key in _FITTED if recipe.settings.get(key) in (None, "fit")]
    return {key: x for key, x in (config | recipe.follow_seed).items() if key not in fitted}


def _recipe(run: Path) -> Recipe:
    return latest_recipe(read_starts(run)) or Recipe()


def _differs(key: str, configs: Settings, group_of: Callable[[Path], Hashable]) -> bool:
    values: dict[Hashable, set[str]] = {}
    for run, config in configs.items():
        values.setdefault(group_of(run), set()).add(repr(config.get(key)))
    return any(len(each) > 1 for each in values.values())


def _keys(settings: Mapping[Path, Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for each in settings.values() for key in each))


def _heading(key: str) -> str:
    return key.removesuffix(".name")
