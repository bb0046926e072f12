"""A prepared run: trains it, and keeps its folder's account of it up to date."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from halfstep import __version__
from halfstep.commands.assembly import build_save_policy
from halfstep.commands.closing_words import describe_end, explain_non_finite, resume_command
from halfstep.commands.workload import Workload
from halfstep.config.schema import TrainConfig, as_yaml
from halfstep.config.section import chosen
from halfstep.data.loader import load_batches
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.checkpoint.run_folder import RunFolder
from halfstep.engine.checkpoint.saver import CheckpointSaver
from halfstep.engine.device import peak_memory_gib
from halfstep.engine.logging.metrics_log import MetricsLog
from halfstep.engine.logging.reporter import Reporter
from halfstep.engine.logging.tracing import traced
from halfstep.engine.loop import Loop, NonFiniteError
from halfstep.engine.progress import Plan, Progress
from halfstep.engine.signals import StopRequest
from halfstep.engine.update import Updater
from halfstep.errors import InputError, RunError

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    status: int
    folder: Path | None


@dataclass
class Run:
    """Every process trains. Only the main one writes."""

    config: TrainConfig
    folder: RunFolder
    workload: Workload
    updater: Updater
    plan: Plan
    progress: Progress

    def train(self) -> Ending:
        is_main, step = self.updater.processes.is_main, self.progress.step
        earlier = read_summary(self.folder.path).get("resumed_at", [])
        self._resumed_at = [*(each for each in earlier if each < step), step] if step else []
        self._describe("running")
        with ExitStack() as held:
            stop = held.enter_context(StopRequest())
            metrics_log = (
                held.enter_context(MetricsLog(self.folder.path, step)) if is_main else None
            )
            reporter = Reporter(self.plan, self.progress, metrics_log, self.updater)
            loop = self._build_loop(reporter, stop)
            try:
                with reporter:
                    loop.run()
            except Exception as error:
                self._record_failure(error)
                raise
            details: dict[str, Any] = {"images_per_second": reporter.images_per_second}
            if self.config.profile:
                details["seconds"] = self.updater.timings.breakdown()
                log.info(
                    f"{self.updater.timings.describe()}\n"
                    f"A trace for ui.perfetto.dev: {self.folder.path / 'trace.json'}"
                )
            self._describe(
                "finished" if self.plan.is_finished(self.progress) else "stopped", **details
            )
            # After a signal, the time that is left may be short.
            if metrics_log and self.config.plots and not stop.signal:
                self._report(loop, metrics_log)
        log.info(describe_end(self.config, self.folder, self.plan, self.progress, self.workload))
        return Ending(128 + stop.signal if stop.signal else 0, self.folder.path)

    def _build_loop(self, reporter: Reporter, stop: StopRequest) -> Loop:
        workload, updater = self.workload, self.updater
        batches = partial(load_batches, workers=chosen(self.config.workers), device=updater.device)
        training = partial(batches, workload.training)
        policy = build_save_policy(self.config, self.plan)
        if not updater.processes.is_main:
            policy = replace(policy, enabled=False)
        elif self.config.profile:
            training = partial(traced, training, self.folder.path / "trace.json")
        return Loop(
            updater=updater,
            training_batches=training,
            validation_batches=partial(batches, workload.validation),
            validation_length=len(workload.validation),
            evaluator=workload.evaluator,
            plan=self.plan,
            progress=self.progress,
            checkpoints=CheckpointSaver(
                self.folder.checkpoints, policy, self.progress, self._state
            ),
            reporter=reporter,
            stop=stop,
        )

    def _record_failure(self, error: Exception) -> None:
        if isinstance(error, NonFiniteError):
            advice = explain_non_finite(self.config, self.folder, self.workload, self.progress.step)
            error.args = (f"{error}\n{advice}",)
        log.debug(f"Failed: {error}", exc_info=not isinstance(error, InputError | RunError))
        self._describe("failed", error=str(error))
        if self.folder.checkpoints.files():
            log.info(
                f"Once that is mended, continue with: {resume_command(self.config, self.folder)}"
            )

    def _report(self, loop: Loop, metrics_log: MetricsLog) -> None:
        # Imported here, so that matplotlib adds nothing to start-up or to training's memory.
        from halfstep.visualization.report import Material, write_report

        workload, releases = self.workload, set(self.updater.freezer.unfreeze_steps().values())
        passed = sorted(step for step in releases if 0 < step <= self.progress.step)
        material = Material(
            self.folder.path,
            workload.dataset,
            workload.training,
            workload.evaluator,
            loop.outputs,
            passed,
            self.updater.device,
        )
        write_report(material, metrics_log)

    def _resolved_config(self) -> dict[str, Any]:
        self.config.accumulation.steps = self.updater.accumulation.steps
        return self.config.model_dump(mode="json")

    def _state(self) -> dict[str, Any]:
        return {
            "halfstep": __version__,
            "config": self._resolved_config(),
            "data": self.workload.facts,
            "processes": self.updater.processes.world_size,
            "releases": self.updater.freezer.unfreeze_steps(),
            **{name: part.state_dict() for name, part in self.updater.stateful().items()},
        }

    def _describe(self, status: str, **details: Any) -> None:
        if not self.updater.processes.is_main:
            return
        progress = self.progress
        self.folder.write_summary(
            {
                "status": status,
                "step": progress.step,
                "total_steps": self.plan.total_steps,
                "metrics": progress.metrics,
                "per_class": progress.per_class,
                "best_step": progress.best_step,
                "best_metrics": progress.best_metrics,
                "skipped_updates": progress.skipped_updates,
                "resumed_at": self._resumed_at,
                "peak_memory_gib": peak_memory_gib(self.updater.device),
                **details,
            }
        )
        self.folder.write("config.yaml", as_yaml(self._resolved_config()))
