"""A sweep. Hydra's sweeper chooses its jobs and its launcher places them; we check them first."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from halfstep.config.arguments import bare_key
from halfstep.config.hydra_job import allow_own_callbacks, logging_restored
from halfstep.config.interpolation import Interpolator
from halfstep.config.job_folders import Job, title_of
from halfstep.config.loader import JOB_NAME, Loader, as_hydra_app, explained, overrides_of
from halfstep.config.quoting import literal, typed_options
from halfstep.config.request import chosen_folder, request_from
from halfstep.config.schema import TrainConfig
from halfstep.config.targets import escaped
from halfstep.errors import InputError

log = logging.getLogger(__name__)

_FOLDER, _SUBDIR = "hydra.sweep.dir", "hydra.sweep.subdir"
_ANY_FOLDER = "JOB_FOLDER"  # for `${run_dir}`, while the job is being identified


def read_sweep(typed: dict[str, str]) -> "Sweep":
    """Every job's config is checked here, before the first starts."""
    with as_hydra_app(), explained():
        return Sweep(typed)


class Sweep(Loader):
    """As the config loader, it sees each job that Hydra composes, and chooses its folder."""

    def __init__(self, typed: dict[str, str]) -> None:
        super().__init__(typed)
        self.typed, self.root = typed, Path()
        given = {key: x for key, x in typed.items() if bare_key(key) not in ("resume", "parallel")}
        if _FOLDER not in given:  # It is no key of a job, so it stays out of override_dirname.
            given = {_FOLDER if bare_key(key) == "run_dir" else key: x for key, x in given.items()}
        self._overrides = overrides_of(given, may_sweep=True)
        master = self.compose(self._overrides, RunMode.MULTIRUN)
        hydra, interpolator = master.config.hydra, Interpolator(master.config)
        bare = {bare_key(key): text for key, text in typed.items()}
        if bare.get("resume", interpolator.get("resume") or "auto") != "auto":
            raise InputError(
                "resume= names one run. A sweep resumes by itself when repeated with the same "
                "run_dir."
            )
        self.run_dir = chosen_folder(master, interpolator, _FOLDER)
        self.has_own_launcher = master.choices["hydra/launcher"] != "basic"
        self.has_own_sweeper = master.choices["hydra/sweeper"] != "basic"
        self.parallel = self._read_parallel(
            bare.get("parallel") or interpolator.get("parallel"), hydra
        )
        self._has_own_subdir = master.is_set(_SUBDIR)

        params = interpolator.get("hydra.sweeper.params") or {}
        lines = [
            *(f"{key}={x}" for key, x in params.items()),
            *interpolator.hydra["overrides"]["task"],
        ]
        parsed = OverridesParser.create(self).parse_overrides(lines)
        by_key = {bare_key(each.get_key_element()): each for each in parsed}
        self._fixed = {key for key, each in by_key.items() if not each.is_sweep_override()}
        planned = [
            self._checked(master.config, overrides, number)
            for number, overrides in enumerate(self._known_jobs(list(by_key.values())))
        ]
        self.example = planned[0]
        self.jobs = [] if self.has_own_sweeper else _distinct(planned)
        if "direction" in hydra.sweeper:
            self._set_direction(hydra.sweeper.direction, master.is_set("hydra.sweeper.direction"))
        allow_own_callbacks(master)

    def run(self, root: Path, run_job: Callable[[Job | InputError, Path], Any]) -> None:
        """`run_job` gives a job's score. It gets the error in place of a job that is refused."""

        def task(_config: DictConfig) -> Any:
            return run_job(*self._current)

        self.root = root
        overrides = [*self._overrides, f"{_FOLDER}={literal(str(root))}", "hydra.mode=MULTIRUN"]
        with as_hydra_app(), logging_restored(), explained():
            Hydra(JOB_NAME, self).multirun(self.config_name, task, overrides)

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """The folder is chosen when Hydra asks for it, since only then is the job numbered."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        subdir = cast(dict[str, str], OmegaConf.to_container(config.hydra.sweep))["subdir"]

        def place_job() -> str:
            with read_write(config.hydra):
                config.hydra.sweep.subdir = subdir
                config.hydra.sweep.subdir = escaped(placed := self._place_job())
            return placed

        OmegaConf.register_new_resolver("job_folder", place_job, replace=True)
        config.hydra.sweep.subdir = "${job_folder:}"
        return config

    def _place_job(self) -> str:
        config = self.latest.config
        try:
            job = self._job()
            folder = job.folder_in(self.root)
            request = request_from(self.latest, job.request.typed, str(folder))
            config.run_dir = escaped(str(folder))
            request = request.with_values({"resume": "auto"})
            self._current: tuple[Job | InputError, Path] = replace(job, request=request), folder
        except InputError as error:  # A sweeper has drawn a value that the schema refuses.
            self._current = error, self.root
        return str(self._current[1].relative_to(self.root))

    def _known_jobs(self, overrides: list[Override]) -> list[list[str]]:
        """All the jobs of a grid, or one example of what another sweeper may choose."""
        if self.has_own_sweeper:
            return [[f"{each.get_key_element()}={_first_value(each)}" for each in overrides]]
        for each in overrides:
            if each.is_interval_sweep():
                raise InputError(
                    f"{each.input_line}: cannot be expanded. List the values with commas, or "
                    "choose a hydra/sweeper that draws them."
                )
            if each.is_sweep_override() and not list(each.sweep_string_iterator()):
                raise InputError(f"{each.input_line}: matches no value, so there is no job.")
        return BasicSweeper.split_arguments(overrides, None)[0]

    def _checked(self, master: DictConfig, overrides: list[str], number: int) -> Job:
        try:
            config = Loader.load_sweep_config(self, master, overrides)
            config.hydra.job.id = config.hydra.job.num = number
            if chosen_folder(self.latest, Interpolator(config), _FOLDER) != self.run_dir:
                raise InputError(
                    f"The sweep's folder ({_FOLDER}, or run_dir) depends on a swept key. Give one "
                    f"folder for all the jobs, and put the key in {_SUBDIR}."
                )
            return self._job()
        except InputError as error:
            title = title_of(self._swept(overrides))
            raise InputError(f"No job was started, because of {title}:\n{error}") from None

    def _job(self) -> Job:
        """The job that was composed last."""
        config = self.latest.config
        with open_dict(config):
            config.run_dir = None
        interpolator = Interpolator(config)
        swept = self._swept(interpolator.hydra["overrides"]["task"])
        keys = {bare_key(key): text for key, text in self.typed.items() if "--" not in key[:2]}
        keys = {key: x for key, x in keys.items() if not key.startswith(("hydra.", "hydra/"))}
        keys = {key: x for key, x in keys.items() if key not in ("run_dir", "resume", "parallel")}
        request = request_from(self.latest, self.typed, _ANY_FOLDER)
        subdir = str(interpolator.get(_SUBDIR)) if self._has_own_subdir else None
        if subdir is not None and (Path(subdir).anchor or {*Path(subdir).parts[:1]} <= {".."}):
            raise InputError(f"{_SUBDIR}={subdir}: must name a folder inside the sweep's.")
        return Job(request, keys | swept, swept, config.hydra.job.num, subdir)

    def _swept(self, overrides: list[str]) -> dict[str, str]:
        """A job's own values, as they were typed: Hydra would turn 1e-3 into 0.001."""
        typed = {bare_key(key): text for key, text in self.typed.items()}
        pairs = ((bare_key(key), x) for key, _, x in (each.partition("=") for each in overrides))
        return {
            key: typed_options(key, typed.get(key, ""), TrainConfig).get(text, text)
            for key, text in pairs
            if key not in self._fixed
        }

    def _read_parallel(self, value: Any, hydra: DictConfig) -> int:
        if value is None or str(value) == "1":
            return 1
        if not str(value).isdecimal() or int(value) < 1:
            raise InputError(f"parallel={value}: must be the number of jobs to run side by side.")
        if self.has_own_launcher:
            log.warning(f"parallel={value} is not used, since hydra/launcher places the jobs.")
            return 1
        if hydra.callbacks:
            raise InputError(
                f"parallel={value}: hydra.callbacks would not see the jobs end. Use "
                f"hydra/launcher=joblib hydra.launcher.n_jobs={value}."
            )
        return int(value)

    def _set_direction(self, direction: Any, is_users: bool) -> None:
        """Optuna minimises unless it is told otherwise."""
        mode = self.example.config.direction
        wanted = {"max": "maximize", "min": "minimize"}[mode]
        if not is_users:
            self._overrides.append(f"hydra.sweeper.direction={wanted}")
        elif OmegaConf.is_list(direction) and len(direction) != 1:
            raise InputError("hydra.sweeper.direction: give one, since a job has one score.")
        elif wanted not in str(direction):
            log.warning(
                f"hydra.sweeper.direction is not {wanted}, although monitor_mode is {mode}: the "
                "search will look for the worst score."
            )


def _first_value(override: Override) -> str:
    if isinstance(value := override.value(), IntervalSweep):
        return str(value.end)  # The start may be a zero that is never drawn.
    if override.is_sweep_override():
        return next(override.sweep_string_iterator())
    return override.get_value_element_as_str()


def _distinct(jobs: list[Job]) -> list[Job]:
    """Refuse two jobs that hydra.sweep.subdir would put in one folder."""
    by_folder: dict[str, Job] = {}
    for job in jobs:
        other = by_folder.setdefault(job.subdir or job.digest, job)
        if other.digest != job.digest:
            raise InputError(
                f"{_SUBDIR}: gives the folder {job.subdir} to both {other.title} and {job.title}. "
                "Put every swept key in it."
            )
    return list(by_folder.values())
