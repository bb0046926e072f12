"""The training loop."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile

from halfstep.engine.checkpoints import Checkpoints
from halfstep.engine.contract import Batch, Evaluation, Evaluator
from halfstep.engine.evaluation import gather_findings
from halfstep.engine.progress import Plan, Progress
from halfstep.engine.reporter import Reporter
from halfstep.engine.signals import StopRequest
from halfstep.engine.update import Outcome, Updater
from halfstep.errors import InputError, RunError

MOST_SKIPS_IN_A_ROW = 10

BatchStream = Generator[Batch, None, None]


@dataclass
class Loop:
    updater: Updater
    training_batches: Callable[[range], BatchStream]  # for the updates that follow those steps
    validation_batches: Callable[[], BatchStream]
    evaluator: Evaluator
    plan: Plan
    progress: Progress
    checkpoints: Checkpoints
    reporter: Reporter
    stop: StopRequest

    def run(self) -> None:
        """Train until the plan's last step or a stop request, and save."""
        try:
            self._train()
        except (InputError, RunError):
            # These arise between commits, so the state is whole and worth keeping.
            self.checkpoints.save_if_possible()
            raise
        finally:
            self.checkpoints.wait()
        self.checkpoints.save_or_fail()

    def _train(self) -> None:
        plan, progress = self.plan, self.progress
        with closing(self.training_batches(range(progress.step, plan.last_step))) as batches:
            while True:
                # Before the update, so that a resume makes up for an evaluation cut short.
                is_due = (
                    plan.evaluates_at(progress.step) and progress.evaluated_step != progress.step
                )
                if is_due and (evaluation := self._evaluate()):
                    self.reporter.evaluated(evaluation)
                    progress.count_evaluation(evaluation)
                if progress.step >= plan.last_step or self.stop.signal:
                    return
                self.checkpoints.save_if_due()

                batch = next(batches)
                lr = self.updater.optimizer.lr(progress.step)
                outcome = self.updater.update(batch, progress.step)
                progress.count_update(skipped=outcome.skipped_for is not None)
                self.reporter.updated(batch, outcome, lr)
                if outcome.skipped_for and progress.skipped_in_a_row % MOST_SKIPS_IN_A_ROW == 0:
                    raise RunError(self._explain_skips(outcome))

    def _evaluate(self) -> Evaluation | None:
        """Score the averaged weights where there are any. None if a stop request cuts it short."""
        updater = self.updater
        model = updater.ema.model if updater.ema else updater.model
        with closing(self.validation_batches()) as batches:
            numbered = takewhile(lambda _: not self.stop.signal, enumerate(batches))
            findings = gather_findings(
                model,
                self.evaluator,
                numbered,
                updater.precision,
                updater.seed,
                updater.accumulation.steps,
            )
        return None if self.stop.signal else self.evaluator.result(findings)

    def _explain_skips(self, outcome: Outcome) -> str:
        wider = ", or use precision=bf16 or fp32" if self.updater.loss_scale else ""
        return (
            f"{MOST_SKIPS_IN_A_ROW} updates in a row were skipped. Values first go non-finite in "
            f"{outcome.skipped_for}. Lower optimizer.lr{wider}."
        )
