"""Expanding `-m` arguments into jobs, each with a folder that follows from its settings."""

import hashlib
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.config.groups import list_groups
from halfstep.config.request import read_config
from halfstep.config.schema import TrainConfig
from halfstep.config.section import holds_text, keys_of
from halfstep.errors import InputError

# These change how a job is run or kept, but not which job it is.
_NEUTRAL = (
    *("workers", "log_every_steps", "stop_after", "checkpoint"),
    *("max_minutes", "logger", "callbacks"),
    *("plots", "profile", "data.cache"),
)
_LONGEST_VALUE, _LONGEST_NAME = 20, 80
_SWEEP_FUNCTION = re.compile(r"(range|choice|interval|glob|tag|sort|shuffle|int|float)\(.*\)")


@dataclass(frozen=True)
class Job:
    typed: dict[str, str]
    swept: dict[str, str]
    devices: int = 1

    @property
    def title(self) -> str:
        return " ".join(f"{key}={text}" for key, text in self.swept.items()) or "the only one"

    def folder_in(self, root: Path) -> Path:
        """Found by the digest, so that sweeping one more key does not orphan finished jobs."""
        identity = sorted(
            (k, v)
            for k, v in self.typed.items()
            if not any(k == n or k.startswith((f"{n}.", f"{n}_")) for n in _NEUTRAL)
            or k in self.swept
        )
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:6]
        words = [
            text
            if key in ("model", "precision", "optimizer", "schedule")
            else f"{key.rpartition('.')[2]}-{Path(text).name[-_LONGEST_VALUE:]}"
            for key, text in self.swept.items()
        ]
        name = re.sub(r"[^\w.-]+", "-", "_".join(words))[:_LONGEST_NAME].strip(".-") or "job"
        return next(root.glob(f"*_{digest}"), root / f"{name}_{digest}")


@dataclass(frozen=True)
class Sweep:
    jobs: list[Job]  # empty where a Hydra sweeper chooses them
    fixed: dict[str, str]
    run_dir: str | None
    parallel: int
    hydra_overrides: list[str] = field(default_factory=list)  # where a Hydra plugin is asked for


def read_sweep(typed: dict[str, str]) -> Sweep:
    """Every job's config is checked here, before the first starts."""
    typed = dict(typed)
    run_dir, parallel = typed.pop("run_dir", None), typed.pop("parallel", "1")
    if typed.pop("resume", "auto") != "auto":
        raise InputError(
            "resume= names one run. A sweep resumes by itself when repeated with the same run_dir."
        )
    if not parallel.isdecimal() or int(parallel) < 1:
        raise InputError(f"parallel={parallel}: must be the number of jobs to run side by side.")
    for_hydra = [f"{key}={typed.pop(key)}" for key in list(typed) if re.match(r"hydra[./]", key)]
    has_sweeper = any(each.startswith("hydra/sweeper") for each in for_hydra)
    options = {key: _options(key, text, has_sweeper) for key, text in typed.items()}
    fixed = {key: each[0] for key, each in options.items() if len(each) == 1}
    swept = {key: each for key, each in options.items() if len(each) != 1}
    known = {key: each for key, each in swept.items() if each}
    jobs = [
        make_job(fixed, dict(zip(known, values, strict=True)))
        for values in itertools.product(*known.values())
    ]
    if for_hydra:
        # Hydra gets only the swept keys, whose grammar is its own; a value needs "++" to be added.
        for_hydra += [f"{'' if key in list_groups() else '++'}{key}={typed[key]}" for key in swept]
    return Sweep([] if has_sweeper else jobs, fixed, run_dir, int(parallel), for_hydra)


def make_job(fixed: dict[str, str], swept: dict[str, str]) -> Job:
    job = Job(fixed | swept, swept)
    try:
        return Job(job.typed, swept, read_config(job.typed).devices)
    except InputError as error:
        raise InputError(f"No job was started, because of {job.title}:\n{error}") from None


def _options(key: str, text: str, has_sweeper: bool) -> list[str]:
    """Empty for a range that only a sweeper can draw from."""
    field_info = keys_of(TrainConfig).get(key)
    if (field_info and holds_text(field_info)) or not _SWEEP_FUNCTION.fullmatch(text):
        return list(dict.fromkeys(_split_at_commas(text)))
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_overrides([f"key={text}"])[0]
        if override.is_interval_sweep() and has_sweeper:
            return []
        return list(override.sweep_string_iterator())
    except (HydraException, AssertionError):
        raise InputError(
            f"{key}={text}: cannot be expanded. List the values with commas, or choose a "
            "hydra/sweeper that draws them."
        ) from None


def _split_at_commas(text: str) -> list[str]:
    """Outside brackets, and outside quotes that open a value."""
    pieces, depth, quote = [""], 0, ""
    for character in text:
        if quote or (character in "\"'" and not pieces[-1]):
            quote = "" if character == quote else quote or character
        else:
            depth += (character in "[{") - (character in "]}")
        if character == "," and depth <= 0 and not quote:
            pieces.append("")
        else:
            pieces[-1] += character
    return pieces
