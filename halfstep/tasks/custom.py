"""A user's own `halfstep.Model` on their own map-style datasets, under `fit` or under `train`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torch.utils.data import ConcatDataset

from halfstep.config.datasets import DataBase
from halfstep.config.models import OwnSettings
from halfstep.config.schema import TrainConfig
from halfstep.config.targets import without_targets
from halfstep.data.collation import CollateFn
from halfstep.data.sample_batches import OrderedSamples, Samples, ShuffledSamples
from halfstep.engine.contract import Evaluator, Model
from halfstep.errors import InputError
from halfstep.tasks import own_data
from halfstep.tasks.base import EvaluationData, LoadedModel, RunContext, Task, TaskData
from halfstep.tasks.own_evaluation import MeanEvaluator, OwnEvaluator, has_own_evaluation
from halfstep.tasks.plain_module import LossEvaluator, ModuleWithLoss
from halfstep.tasks.user_model import build_user_model

_ONLY_UNDER_FIT = (
    "This run was trained by halfstep.fit, and a checkpoint never says which code to run. To "
    "continue it, call fit again with resume=. To use it, build the model in Python, and call "
    'model.load_state_dict(torch.load("RUN/checkpoints/last.pt")["model"]); "ema" in place of '
    '"model" gives the averaged weights that were evaluated.'
)


@dataclass(frozen=True)
class SampleDataset:
    splits: dict[str, Any]
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    digest: str = ""  # of the keys that built it, since its content is never read whole

    def fingerprint(self) -> str:
        return f"{len(self.splits['train'])} samples{self.digest}"


class OwnModelTask(Task[SampleDataset, Model]):
    """A plain `halfstep.Model` under `model._target_`, on `data.train` and `data.val`."""

    brings_own_weights = True
    prediction_hint = "Call it from your own code, or export its weights with format=safetensors."
    collate_fn: CollateFn | None = None

    def read_dataset(self, config: TrainConfig, *, to_train: bool) -> SampleDataset:
        data = config.data
        if not (data.train if to_train else data.is_own):
            raise InputError(
                f"model={config.model.name}: is a plain halfstep.Model, which needs its own "
                "datasets. Give data.train._target_=MODULE.NAME, and data.val._target_ to evaluate."
            )
        splits = own_data.build_datasets(data)
        classes = own_data.classes_of(next(iter(splits.values())))
        return SampleDataset(splits, classes, own_data.unused_root(data), _digest(data))

    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> Model:
        settings = cast(OwnSettings, config.model)
        return build_user_model(settings, classes, Model)  # type: ignore[type-abstract]

    def training_data(self, run: RunContext[Model], dataset: SampleDataset) -> TaskData:
        data, train, val = run.config.data, dataset.splits["train"], dataset.splits.get("val", [])
        samples = self._samples(run.model, train, own_data.build_transform(data))
        sizes = f"train {len(train):,} samples; val {len(val):,} samples"
        return TaskData(
            ShuffledSamples(samples, run.order),
            self._evaluation_data(run.model, val, run.order.batch_size),
            summary={"data": f"{own_data.describe_source(data)}\n{sizes}".strip()},
        )

    def evaluation_data(
        self, loaded: LoadedModel[Model], dataset: SampleDataset, split: str, batch_size: int
    ) -> EvaluationData:
        return self._evaluation_data(loaded.model, dataset.splits[split], batch_size)

    def join_splits(self, splits: Sequence[Any]) -> Any:
        return ConcatDataset(splits)

    def sample_path(self, split: Any, index: int) -> None:
        return None

    def _evaluation_data(self, model: Model, dataset: Any, batch_size: int) -> EvaluationData:
        evaluator: Evaluator[Any] = OwnEvaluator() if has_own_evaluation(model) else MeanEvaluator()
        if isinstance(model, ModuleWithLoss):
            evaluator = LossEvaluator()
        batches = OrderedSamples(self._samples(model, dataset), batch_size)
        data = EvaluationData(batches, evaluator, len(dataset))
        is_mean = isinstance(evaluator, MeanEvaluator)
        return data._replace(analyse=MeanEvaluator.analyse) if is_mean else data

    def _samples(self, model: Model, dataset: Any, transform: Any = None) -> Samples:
        with_rows = isinstance(model, ModuleWithLoss)
        return Samples(dataset, transform, self.collate_fn, with_rows=with_rows)


@dataclass(frozen=True)
class CustomTask(OwnModelTask):
    """`fit` supplies the model and the dataset. The commands have neither, and refuse its runs."""

    model: Model | None = None
    dataset: SampleDataset | None = None
    collate_fn: CollateFn | None = None

    def read_dataset(self, config: TrainConfig, *, to_train: bool) -> SampleDataset:
        if self.dataset is None:
            raise InputError(_ONLY_UNDER_FIT)
        if not len(self.dataset.splits["train"]):
            raise InputError("The training dataset is empty.")
        return self.dataset

    def build_model(self, config: TrainConfig, classes: Sequence[str]) -> Model:
        if self.model is None:
            raise InputError(_ONLY_UNDER_FIT)
        return self.model


def _digest(data: DataBase) -> str:
    keys = json.dumps(without_targets([data.train, data.val]), sort_keys=True)
    return f", {hashlib.sha256(keys.encode()).hexdigest()}"
