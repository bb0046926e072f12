"""All that the engine knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

# Tensors with one row a sample, so that the engine can split any batch.
# Those named "counts/..." are also summed and logged.
Batch = dict[str, Tensor]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # torch.compile, with its options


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

    def metrics(self, batch: Batch) -> dict[str, Tensor]:
        """For `fit`: one value a sample, to be averaged. The first picks the best checkpoint."""
        return {}

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """For each tensor sized by the classes: what its rows would mean with these classes."""
        return {}

    def after_initial_weights(self, fresh: list[str]) -> None:
        """Runs once initial weights are loaded, with the names of the tensors that they lacked."""

    def current_name(self, name: str) -> str:
        """What this model calls a tensor that a file of initial weights calls `name`."""
        return name

    def _compile_losses(self, compiler: Compiler) -> Callable[[Batch], Losses]:
        """`losses`, compiled. Models may compile it in pieces, so that fewer shapes reach each."""
        return compiler(self.losses)


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # fractions; the first picks the best checkpoint, higher being better
    per_class: dict[str, dict[str, float]]
    loss: float | None = None
    picks_best: bool = True  # False where no metric says how good the model is


ModelT = TypeVar("ModelT", bound=Model, contravariant=True)


class Evaluator(Protocol[ModelT]):
    """Keeps no state, so that outputs can come from any batch in any process."""

    def evaluate_batch(self, model: ModelT, batch: Batch) -> Any:
        """One batch's outputs. Runs under autocast and no_grad, in evaluation mode."""

    def result(self, outputs: list[Any]) -> Evaluation: ...
