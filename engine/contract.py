"""All that the engine knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

# Tensors with one row a sample, so that the engine can split any batch.
# Those named "counts/..." are also summed and logged.
Batch = dict[str, Tensor]


class Losses(NamedTuple):
    """Sums, never means: only the engine sees the whole batch, so only it can divide."""

    sums: dict[str, Tensor]  # named fp32 scalars
    averaged_over: Tensor | int  # a count, such as of samples or matched anchors
    carry: Tensor | None = None  # handed to `after_update` if the update commits


class Model(nn.Module, ABC):
    """A forward pass may change buffers, which the engine rolls back, and nothing else."""

    @abstractmethod
    def losses(self, batch: Batch) -> Losses:
        """The losses of one micro-batch. Runs under autocast, and should not sync with the host."""

    def parts(self) -> dict[str, list[str]]:
        """Names to freeze by, from input to output, each with its modules' names.

        A part called `backbone.x` also answers to `backbone`.
        """
        return {name: [name] for name, child in self.named_children() if list(child.parameters())}

    def after_update(self, carried: list[Tensor]) -> None:
        """Runs once after each committed update, with the micro-batches' `carry` in order."""

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """For each tensor sized by the classes: what its rows would mean with these classes."""
        return {}


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # fractions; the first picks the best checkpoint, higher being better
    per_class: dict[str, dict[str, float]]


class Evaluator(Protocol):
    def reset(self) -> None: ...

    def add(self, model: Model, batch: Batch) -> None:
        """Runs under autocast, without gradients, with the model in evaluation mode."""

    def result(self) -> Evaluation: ...
