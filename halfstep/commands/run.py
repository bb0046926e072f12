"""A prepared run: trains it, and keeps its folder's account of it up to date."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from halfstep import __version__
from halfstep.commands.assembly import build_save_policy
from halfstep.commands.summary import describe_end, resume_command
from halfstep.commands.workload import Workload
from halfstep.config.schema import TrainConfig
from halfstep.config.section import chosen
from halfstep.data.loader import load
from halfstep.engine.checkpoints import Checkpoints
from halfstep.engine.device import peak_memory_gib
from halfstep.engine.loop import Loop
from halfstep.engine.metrics_log import MetricsLog
from halfstep.engine.progress import Plan, Progress
from halfstep.engine.reporter import Reporter
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.signals import StopRequest
from halfstep.engine.update import Updater
from halfstep.errors import InputError, RunError

log = logging.getLogger(__name__)


@dataclass
class Run:
    config: TrainConfig
    folder: RunFolder
    workload: Workload
    updater: Updater
    plan: Plan
    progress: Progress

    def train(self) -> int:
        """Returns the exit status."""
        plan, progress, workload = self.plan, self.progress, self.workload
        device = self.updater.device
        batches = partial(load, workers=chosen(self.config.workers), device=device)
        policy = build_save_policy(self.config, plan)
        self._describe("running")
        with (
            StopRequest() as stop,
            MetricsLog(self.folder.path, progress.step) as metrics_log,
            Reporter(plan, progress, metrics_log, device) as reporter,
        ):
            loop = Loop(
                updater=self.updater,
                training_batches=partial(batches, workload.training),
                validation_batches=partial(
                    batches, workload.validation, range(len(workload.validation))
                ),
                evaluator=workload.evaluator,
                plan=plan,
                progress=progress,
                checkpoints=Checkpoints(self.folder.checkpoints, policy, progress, self._state),
                reporter=reporter,
                stop=stop,
            )
            try:
                loop.run()
            except Exception as error:
                is_explained = isinstance(error, InputError | RunError)
                log.debug(f"Failed: {error}", exc_info=not is_explained)
                self._describe("failed", error=str(error))
                if self.folder.checkpoints.files():
                    log.info(f"Once that is mended, continue with: {resume_command(self.folder)}")
                raise
            status = "finished" if plan.is_finished(progress) else "stopped"
            self._describe(status, images_per_second=reporter.images_per_second)
        log.info(describe_end(self.folder, plan, progress, workload))
        return 128 + stop.signal if stop.signal else 0

    def _resolved_config(self) -> dict[str, Any]:
        self.config.accumulation.steps = self.updater.accumulation.steps
        return self.config.model_dump(mode="json")

    def _state(self) -> dict[str, Any]:
        return {
            "halfstep": __version__,
            "config": self._resolved_config(),
            "data": self.workload.facts,
            "releases": self.updater.freezer.release_steps(),
            **{name: part.state_dict() for name, part in self.updater.stateful().items()},
        }

    def _describe(self, status: str, **details: Any) -> None:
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
                "peak_memory_gib": peak_memory_gib(self.updater.device),
                **details,
            }
        )
        config = yaml.safe_dump(self._resolved_config(), sort_keys=False, allow_unicode=True)
        self.folder.write("config.yaml", config)
