"""A whole task in one file: fitting a plane to generated points, scored by R²."""

from dataclasses import dataclass, field

import torch

from halfstep import Losses, Model
from halfstep.engine.contract import Evaluation
from halfstep.tasks.base import EvaluationData, Task, TaskData


class Plane(Model):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(2, 1)

    def errors(self, points):
        return self.head(points[:, :2]).float()[:, 0] - points[:, 2]

    def losses(self, batch):
        return Losses(
            {"squared": self.errors(batch["points"]).square().sum()}, len(batch["points"])
        )


@dataclass
class Points:
    splits: dict
    classes: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    def fingerprint(self):
        return str(self.splits["train"].sum().item())


@dataclass
class Batches:
    points: torch.Tensor
    order: object

    def __getitem__(self, step):
        return {"points": self.points[self.order.indices(step)]}


class RSquared:
    def evaluate_batch(self, model, batch):
        return model.errors(batch["points"]), batch["points"][:, 2]

    def result(self, outputs):
        errors, heights = map(torch.cat, zip(*outputs, strict=True))
        return Evaluation({"r2": 1 - (errors.square().mean() / heights.var()).item()}, {})


class PlaneTask(Task):
    def read_dataset(self, config, *, to_train):
        xy = torch.randn(48, 2, generator=torch.Generator().manual_seed(0))
        points = torch.cat([xy, xy @ torch.tensor([[2.0], [-1.0]])], dim=1)
        return Points({"train": points[:32], "val": points[32:]})

    def build_model(self, config, classes):
        return Plane()

    def training_data(self, run, dataset):
        validation = self.evaluation_data(None, dataset, "val", run.order.batch_size)
        return TaskData(Batches(dataset.splits["train"], run.order), validation, {"data": "points"})

    def evaluation_data(self, loaded, dataset, split, batch_size):
        points = dataset.splits[split]
        batches = [{"points": each} for each in points.split(batch_size)]
        return EvaluationData(batches, RSquared(), len(points))
