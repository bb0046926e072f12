"""The planned length of a run, and its progress so far."""

from dataclasses import asdict, dataclass, field
from typing import Any

from halfstep.engine.contract import Evaluation


@dataclass(frozen=True)
class Plan:
    """A run's length and intervals, all in steps."""

    samples: int  # per epoch
    batch_size: int
    total_steps: int
    steps_per_epoch: int
    evaluate_every: int
    log_every: int
    stop_after: int | None = None
    evaluate_at_start: bool = False
    validation_samples: int = 0  # per evaluation

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.stop_after or self.total_steps)

    def samples_at(self, step: int) -> int:
        """Return the size of the batch at this 0-based step. An epoch's last may be smaller."""
        return min(self.batch_size, self.samples - step % self.steps_per_epoch * self.batch_size)

    def evaluates_at(self, step: int) -> bool:
        if step == 0:
            return self.evaluate_at_start
        return step % self.evaluate_every == 0 or step == self.total_steps

    def is_finished(self, progress: "Progress") -> bool:
        return progress.step == progress.evaluated_step == self.total_steps

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or self.evaluates_at(step)


@dataclass
class Progress:
    step: int = 0  # the number of batches consumed, including skipped ones
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    per_class: dict[str, dict[str, float]] = field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)

    def count_update(self, *, skipped: bool) -> None:
        self.step += 1
        self.skipped_updates += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0

    def count_evaluation(self, evaluation: Evaluation) -> None:
        self.evaluated_step = self.step
        self.metrics, self.per_class = evaluation.metrics, evaluation.per_class
        if not evaluation.picks_best:
            return
        name, score = next(iter(self.metrics.items()))
        is_better = self.best_step is None or score >= self.best_metrics[name]
        if is_better and self.step > 0:
            self.best_step, self.best_metrics = self.step, self.metrics

    def forget_best(self) -> None:
        self.best_step, self.best_metrics = None, {}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)
