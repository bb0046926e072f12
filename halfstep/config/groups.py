"""The YAML groups: the built-in ones, and a user's own in `conf/` of the working folder."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml

from halfstep import conf
from halfstep.config.optimizers import SAM_NAMES
from halfstep.config.own_optimizers import set_values
from halfstep.config.targets import escaped, find_targets, is_trusted
from halfstep.config.validation import Tree
from halfstep.errors import InputError, did_you_mean

BUILT_IN = Path(conf.__file__).resolve().parent


def own_folder() -> Path | None:
    folder = Path("conf").resolve()
    return folder if folder.is_dir() and folder != BUILT_IN else None


def list_groups() -> dict[str, list[str]]:
    """Each group's options. A file that starts with an underscore is a base for others."""
    groups = sorted(folder.name for folder in BUILT_IN.glob("[!_]*") if folder.is_dir())
    roots = [root for root in (BUILT_IN, own_folder()) if root]
    return {
        group: sorted({file.stem for root in roots for file in (root / group).glob("[!_]*.yaml")})
        for group in groups
    }


def parse_choices(typed: dict[str, str]) -> dict[str, str]:
    """The typed keys that are groups, with their options."""
    groups = list_groups()
    choices = {key: text for key, text in typed.items() if key in groups}
    for group, option in choices.items():
        if option not in groups[group]:
            hint = did_you_mean(option, groups[group])
            if "," in option:
                hint = " To sweep over several, add -m."
            if group == "accumulation" and option.lstrip("x").isdigit():
                hint = f" Did you mean accumulation.steps={option.lstrip('x')}?"
            raise InputError(f"{group}={option}: choose from {', '.join(groups[group])}.{hint}")
        own, built_in = (
            (root or BUILT_IN) / group / f"{option}.yaml" for root in (own_folder(), BUILT_IN)
        )
        if own.exists() and built_in.exists() and own.read_bytes() != built_in.read_bytes():
            raise InputError(f"{own}: has a built-in's name, so Hydra would ignore it. Rename it.")
    return choices


def hydra_search_path() -> list[str]:
    folder = own_folder()
    quoted = json.dumps(f"file://{folder}", ensure_ascii=False)
    return [f"hydra.searchpath=[{quoted}]"] if folder else []


def compose_tree(choices: dict[str, str], values: dict[str, Any]) -> Tree:
    """The chosen YAML files with the values on top. The files may interpolate; the values not."""
    from omegaconf import OmegaConf  # Imported here, as Hydra is, since `--help` needs neither.

    overrides = (*(f"{group}={option}" for group, option in choices.items()), *hydra_search_path())
    files = (file for root in (BUILT_IN, own_folder()) if root for file in root.rglob("*.yaml"))
    with _explained():
        tree = copy.deepcopy(
            _composed(overrides, tuple(file.read_bytes() for file in files if file.is_file()))
        )
        set_values(tree, escaped(values), lambda name: escaped(read_optimizer(name)))
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True))


def read_optimizer(option: str) -> Tree:
    """The keys of one option of `optimizer`, for SAM's base."""
    if option not in (options := list_groups()["optimizer"]):
        raise InputError(
            f"optimizer.base={option}: choose from "
            f"{', '.join(each for each in options if each not in SAM_NAMES)}."
            f"{did_you_mean(option, options)}"
        )
    return cast(Tree, compose_tree({"optimizer": option}, {})["optimizer"])


def arguments_naming_targets(tree: Tree, experiment: str | None) -> dict[str, str]:
    """What to type to name a config's own code again: its YAML files, or else the keys."""
    found, choices = find_targets(tree), {}
    own = {key: target for key, target in found.items() if target and not is_trusted(key, target)}
    if not own:
        return {}
    # Composing is slow, so only the groups that may hold the code are tried.
    holders = {"model", *(key.partition(".")[0] for key in own)}
    names = {key: tree[key].get("name") for key in holders if isinstance(tree.get(key), dict)}
    for group, options in list_groups().items():
        option = experiment if group == "experiment" else names.get(group)
        if option in options and own.items() & _targets_of({group: option}).items():
            choices[group] = option
    named = _targets_of(choices)
    return choices | {key: target for key, target in own.items() if named.get(key) != target}


def _targets_of(choices: dict[str, str]) -> dict[str, Any]:
    try:
        return find_targets(compose_tree(choices, {}))
    except InputError:  # The files may have been edited since the run began.
        return {}


@lru_cache
def _composed(overrides: tuple[str, ...], _contents: tuple[bytes, ...]) -> Tree:
    """Remembered until a file changes, since a sweep asks again for every job."""
    from hydra import compose, initialize_config_module
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    callers_hydra = GlobalHydra.instance().hydra  # where the caller is a Hydra app too
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("halfstep.conf", version_base="1.3"):
            return cast(Tree, OmegaConf.to_container(compose("config", list(overrides))))
    finally:
        GlobalHydra.instance().hydra = callers_hydra


@contextmanager
def _explained() -> Iterator[None]:
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = str(error).partition("Config search path")[0].strip()
        raise InputError(f"The config cannot be composed: {cause}") from None
