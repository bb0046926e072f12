"""The contract between a kind of problem and the commands."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from halfstep.config.resolve import ResolvedConfig
from halfstep.config.schema import TrainConfig
from halfstep.data.dataset import ImageSource
from halfstep.data.loader import Batches
from halfstep.data.order import Order
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.engine.contract import Batch, Evaluator, Model
from halfstep.engine.precision import Precision
from halfstep.errors import InputError
from halfstep.models.label_issues import LabelIssue
from halfstep.visualization.scores import Analysis

# A checkpoint's `data`: `classes`, `train_images`, the dataset's `fingerprint`, and what the task
# adds to prepare inputs as training did, such as a detector's `canvas`.
Metadata = dict[str, Any]
LoadBatch = Callable[[], Batch]  # gives one augmented training batch
Plots = dict[str, Callable[[Path], None]]  # file name → the function that draws it


class Dataset(Protocol):
    """What the commands need of any task's dataset. A split only has to have a length."""

    @property
    def classes(self) -> list[str]: ...
    @property
    def splits(self) -> Mapping[str, Any]: ...
    @property
    def notes(self) -> list[str]: ...
    def fingerprint(self) -> str: ...


class SizedBatches(Batches, Sized, Protocol): ...


DatasetT = TypeVar("DatasetT", bound=Dataset)
ModelT = TypeVar("ModelT", bound=Model)


class EvaluationData(NamedTuple):
    batches: SizedBatches
    evaluator: Evaluator[Any]
    samples: int  # how many are scored
    analyse: Callable[[list[Any]], Analysis] = lambda _outputs: Analysis()  # for a report
    label_issues: Callable[[list[Any]], list[LabelIssue]] = lambda _outputs: []


class TaskData(NamedTuple):
    training: Batches  # indexed by step
    validation: EvaluationData
    summary: dict[str, str]  # rows of the start-up summary
    warnings: Sequence[str] = ()


class Prediction(NamedTuple):
    """One object in an image, or one class of it."""

    label: str
    score: float
    box: tuple[float, ...] | None = None  # x0, y0, x1, y1 in the image's pixels; None for a class

    def as_json(self) -> dict[str, Any]:
        box = {"box": [round(corner, 2) for corner in self.box]} if self.box else {}
        return {"label": self.label, "score": self.score, **box}


class ExportSpec(NamedTuple):
    """A model as it is deployed: from (N, H, W, 3) uint8 images to named outputs."""

    forward: Callable[[Tensor], tuple[Tensor, ...]]
    outputs: list[str]
    metadata: dict[str, Any]  # at least `preprocessing`
    is_two_stage: bool = False  # takes one image at a time, and gives a varying number of rows


@dataclass(frozen=True)
class LoadedModel(Generic[ModelT]):
    """A trained model in evaluation mode, with all that is needed to prepare its input."""

    task: "Task[Any, ModelT]"
    model: ModelT
    config: TrainConfig
    metadata: Metadata
    weights: Weights
    precision: Precision

    @property
    def classes(self) -> list[str]:
        return list(self.metadata["classes"])


class RunContext(NamedTuple, Generic[ModelT]):
    """What a task builds a run's batches from, besides its dataset."""

    config: ResolvedConfig
    model: ModelT
    metadata: Metadata
    order: Order


class Task(ABC, Generic[DatasetT, ModelT]):
    """The abstract methods give training, resuming and evaluation. The others are optional."""

    can_predict = False
    can_check_labels = False  # True if `evaluation_data` gives `label_issues`
    can_embed = False
    finds_boxes = False
    takes_one_image = False  # True if `predict` cannot take a batch of several
    next_command = ""  # what to suggest doing with a finished run that cannot predict
    prediction_hint = ""  # what to do with a model that cannot predict
    evaluates_with_training_split = False
    brings_own_weights = False  # True if `build_model` may give a model that is already trained

    @abstractmethod
    def read_dataset(self, config: TrainConfig, *, to_train: bool) -> DatasetT:
        """With `to_train`, the dataset has a `train` and a `val` split, held out if need be."""

    def resolve(
        self, config: TrainConfig, dataset: DatasetT, weights: Weights | None, saved: Metadata
    ) -> tuple[TrainConfig, Metadata]:
        """Fill in the task's own null keys, and return what it adds to the metadata.

        `weights` are the initial weights. `saved` is a resumed run's metadata, or else empty.
        """
        return config, {}

    @abstractmethod
    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> ModelT: ...

    @abstractmethod
    def training_data(self, run: RunContext[ModelT], dataset: DatasetT) -> TaskData: ...

    @abstractmethod
    def evaluation_data(
        self, loaded: LoadedModel[ModelT], dataset: DatasetT, split: str, batch_size: int
    ) -> EvaluationData:
        """For `halfstep eval`, whose dataset may have other classes than the model."""

    def join_splits(self, splits: Sequence[Any]) -> Any:
        """One split with the samples of them all, for `split=all`."""
        raise InputError("split=all: this kind of model is scored on one split at a time.")

    def needs_workers(self, config: TrainConfig) -> bool:
        """Whether building a batch on the host is slow enough to starve a GPU."""
        return True

    def has_static_shapes(self, config: TrainConfig) -> bool:
        """Whether the model sees so few tensor shapes that compiling it pays."""
        return False

    def sample_path(self, split: Any, index: int) -> Path | None:
        """The file that a sample comes from, for messages."""
        return split.images.path(index) if hasattr(split, "images") else None

    def plots(self, dataset: DatasetT, batch: LoadBatch) -> Plots:
        """The plots of the training data. Those of the results come from `EvaluationData`."""
        return {}

    def input_metadata(self, config: TrainConfig, saved: Metadata, size: int | None) -> Metadata:
        """The metadata of a loaded model, which may have been given another `image_size`."""
        return saved

    def preprocess(self, loaded: LoadedModel[ModelT], image: ImageSource, sizes: Any) -> Batch:
        """A batch of one image, whose width and height are the one row of `sizes`."""
        raise InputError(f"model={loaded.config.model.name} does not take image files.")

    def predict(
        self, loaded: LoadedModel[ModelT], batch: Batch, min_score: float | None
    ) -> list[list[Prediction]]:
        """Each image's predictions, best first. Needed if `can_predict`."""
        raise NotImplementedError

    def embed(self, loaded: LoadedModel[ModelT], batch: Batch) -> Tensor:
        """The images' (N, channels) features. Needed if `can_embed`."""
        raise NotImplementedError

    def export_spec(self, loaded: LoadedModel[ModelT]) -> ExportSpec:
        raise InputError(f"format=onnx: cannot hold model={loaded.config.model.name}.")

    def exported_model(
        self, network: nn.Module, config: TrainConfig, classes: Sequence[str], **postprocessing: Any
    ) -> Model:
        """A stand-in for the model, around a `network` that gives `export_spec`'s outputs."""
        raise InputError(f"An ONNX file cannot hold model={config.model.name}.")

    def shared_module(self, model: ModelT) -> nn.Module:
        """The part of the model that a safetensors export holds."""
        return model
