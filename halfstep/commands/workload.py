"""What a kind of task hands to the train command."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Protocol

from halfstep.config.datasets import DataBase
from halfstep.config.models import ModelBase, YoloBase
from halfstep.data.dataset import DetectionDataset
from halfstep.data.image_sets import ImageDataset
from halfstep.data.loader import Batches
from halfstep.data.order import Order
from halfstep.engine.contract import Evaluator, Model


class CountedBatches(Batches, Sized, Protocol): ...


@dataclass(frozen=True)
class Workload:
    model: Model
    dataset: DetectionDataset | ImageDataset | None  # None under `halfstep.fit`
    order: Order
    training: Batches
    validation: CountedBatches
    evaluator: Evaluator[Any] | None
    # A checkpoint's `data`: at least `classes`, `train_images` and the content's `fingerprint`.
    facts: dict[str, Any]
    summary: dict[str, str]  # lines for the start-up summary
    notes: list[str]
    needs_workers: bool = True
    can_predict: bool = True
    has_static_shapes: bool = True  # so that compiling pays


def own_settings(settings: ModelBase) -> dict[str, Any]:
    """The arguments of the model's constructor. Only YOLO has several networks to name."""
    others = {"names", "cfg", "multi_scale"} if isinstance(settings, YoloBase) else {"name"}
    return settings.model_dump(mode="json", exclude={*ModelBase.model_fields, *others})


def describe_storage(data: DataBase, total_bytes: int) -> str:
    """Also resolves `data.cache`."""
    if data.cache is None:
        data.cache = total_bytes <= data.cache_gib * 2**30
    return f"kept in memory ({total_bytes / 2**20:,.0f} MiB)" if data.cache else "read at each use"
