"""The score that picks the best checkpoint and decides on early stopping."""

from dataclasses import dataclass
from typing import Literal

from halfstep.engine.contract import Evaluation
from halfstep.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Monitor:
    name: str | None = None  # None for an evaluation's first metric
    mode: Literal["min", "max"] = "max"
    patience: int | None = None  # in evaluations
    min_delta: float = 0

    def metrics_of(self, evaluation: Evaluation) -> dict[str, float]:
        """The metrics to record, which include the loss if that is what is monitored."""
        if self.name == "loss" and evaluation.loss is not None and evaluation.metrics:
            return evaluation.metrics | {"loss": evaluation.metrics.get("loss", evaluation.loss)}
        return evaluation.metrics

    def name_in(self, evaluation: Evaluation) -> str | None:
        """The monitored metric. None if this evaluation has no finite value for it."""
        metrics = self.metrics_of(evaluation)
        if not metrics or self.name in evaluation.left_out:
            return None
        if self.name is None:
            if self.patience and not evaluation.picks_best and not evaluation.left_out:
                raise InputError(
                    "early_stop.patience: no metric of this run measures its quality. Leave it "
                    f"out, or choose monitor= from {', '.join(metrics)}."
                )
            return next(iter(metrics)) if evaluation.picks_best else None
        if self.name not in metrics:
            options = [*metrics, *evaluation.left_out]
            options += [] if evaluation.loss is None else ["loss"]
            raise InputError(
                f"monitor={self.name}: is not one of this run's metrics. Choose from "
                f"{', '.join(options)}.{did_you_mean(self.name, options)}"
            )
        return self.name

    def gain(self, score: float, earlier: float) -> float:
        return score - earlier if self.mode == "max" else earlier - score
