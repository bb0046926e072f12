"""Evaluating a user's model by its own methods."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halfstep.engine.contract import Evaluation, Evaluator, Model
from halfstep.errors import InputError
from halfstep.models.bootstrap import intervals_of_means
from halfstep.visualization.scores import Analysis


def has_own_evaluation(model: Model) -> bool:
    names = ("evaluation_step", "evaluation_metrics")
    missing = [name for name in names if getattr(type(model), name) is getattr(Model, name)]
    if len(missing) == 1:
        raise InputError(
            f"{type(model).__name__} lacks {missing[0]}. A model's own evaluation needs both "
            "evaluation_step(batch) and evaluation_metrics(outputs)."
        )
    return not missing


def with_own_evaluation(model: Model, built_in: Evaluator[Any]) -> Evaluator[Any]:
    """The model's own metrics come first, if it has any, and those of its task follow."""
    return OwnEvaluator(built_in) if has_own_evaluation(model) else built_in


def built_in_outputs(outputs: list[Any]) -> list[Any]:
    """What the task's own evaluator gave, which its plots are drawn from."""
    return [each.built_in if isinstance(each, _Outputs) else each for each in outputs]


class _Outputs(NamedTuple):
    own: Any
    built_in: Any


class OwnEvaluator:
    """Scores the whole split with `evaluation_metrics`. It never calls `losses`."""

    def __init__(self, built_in: Evaluator[Any] | None = None) -> None:
        self._built_in = built_in

    def evaluate_batch(self, model: Model, batch: Any) -> _Outputs:
        self._model = model  # It is the moving average, if the run keeps one.
        built_in = self._built_in and self._built_in.evaluate_batch(model, batch)
        return _Outputs(tree_map_only(Tensor, _kept, model.evaluation_step(batch)), built_in)

    @torch.no_grad()
    def result(self, outputs: list[_Outputs]) -> Evaluation:
        returned = self._model.evaluation_metrics([each.own for each in outputs])
        try:
            metrics = {str(name): float(value) for name, value in returned.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            metrics = {}
        if not metrics:
            raise InputError(
                "evaluation_metrics must return a dict of numbers, such as {'f1': 0.9}, not "
                f"{returned!r:.200}."
            )
        if self._built_in is None:
            return Evaluation(metrics, {})
        theirs = self._built_in.result(built_in_outputs(outputs))
        return theirs._replace(metrics=metrics | theirs.metrics | metrics)


def _kept(tensor: Tensor) -> Tensor:
    """A whole split's outputs wait on the CPU, and are scored in fp32."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_half else tensor).cpu()


class MeanEvaluator:
    """The mean loss, and the mean of each of the model's per-sample `metrics`."""

    def evaluate_batch(self, model: Model, batch: Any) -> tuple[float, float, dict[str, Tensor]]:
        sums, count, _ = model.losses(batch)
        return float(sum(sums.values())), float(count), model.metrics(batch)

    def result(self, outputs: list[tuple[float, float, dict[str, Tensor]]]) -> Evaluation:
        sums, counts, by_batch = zip(*outputs, strict=True)
        loss = sum(sums) / (sum(counts) or 1.0)
        metrics = {
            name: torch.cat([each[name] for each in by_batch]).double().mean().item()
            for name in by_batch[0]
        }
        return Evaluation(metrics or {"negative_loss": -loss}, {}, loss)

    @staticmethod
    def analyse(outputs: list[tuple[float, float, dict[str, Tensor]]]) -> Analysis:
        """An interval for the main metric, which is the model's first."""
        by_batch = [metrics for _, _, metrics in outputs]
        main = {
            name: torch.cat([each[name] for each in by_batch]) for name in list(by_batch[0])[:1]
        }
        return Analysis(intervals=intervals_of_means(main))
