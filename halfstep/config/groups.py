"""The YAML groups: the built-in ones, and a user's own in `conf/` of the working folder."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from halfstep import conf
from halfstep.errors import InputError, did_you_mean

BUILT_IN = Path(conf.__file__).resolve().parent


def own_folder() -> Path | None:
    folder = Path("conf").resolve()
    return folder if folder.is_dir() and folder != BUILT_IN else None


@cache
def built_in_groups() -> list[str]:
    return sorted({path.partition("/")[0] for path in _shipped() if "/" in path})


def is_shipped(path: str) -> bool:
    """Whether a file in our conf/, named as Hydra names it, is ours. A clone has users' too."""
    return path in _shipped()


def list_groups() -> dict[str, list[str]]:
    """Each group's options. A file that starts with an underscore is a base for others."""
    groups: dict[str, set[str]] = {}
    for root in filter(None, (BUILT_IN, own_folder())):
        for file in root.glob("[!_.]*/[!_]*.yaml"):
            groups.setdefault(file.parent.name, set()).add(file.stem)
    return {group: sorted(groups[group]) for group in sorted(groups)}


def unknown_option(group: str, option: str, files: Sequence[str]) -> InputError:
    options = [each for each in files if not each.startswith("_")]
    hint = did_you_mean(option, options)
    if group == "accumulation" and option.lstrip("x").isdigit():
        hint = f" Did you mean accumulation.steps={option.lstrip('x')}?"
    if group.startswith("hydra/"):
        hint += " A plugin's options appear once it is installed."
    return InputError(f"{group}={option}: choose from {', '.join(options)}.{hint}")


@cache
def _shipped() -> list[str]:
    lines = (BUILT_IN / "shipped.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]
