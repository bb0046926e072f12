"""A linear layer on a backbone."""

from collections.abc import Hashable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from halfstep.engine.contract import Batch, Losses, Model
from halfstep.models.backbones.encoder import Encoder
from halfstep.models.backbones.resnet import Stem


class Classifier(Encoder, Model):
    def __init__(
        self, classes: Sequence[str], backbone: str, width: int, stem: Stem, label_smoothing: float
    ) -> None:
        super().__init__(
            backbone, width, stem, nn.BatchNorm2d, lambda n: nn.Linear(n, len(classes))
        )
        self.classes = list(classes)
        self.label_smoothing = label_smoothing

    def losses(self, batch: Batch) -> Losses:
        return self.compare(self(batch["images"][:, 0]), batch["labels"])

    def compare(self, logits: Tensor, labels: Tensor) -> Losses:
        total = F.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=self.label_smoothing
        )
        return Losses({"class": total}, len(labels))

    def parts(self) -> dict[str, list[str]]:
        return self.named_parts()

    def class_rows(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        return {"head.weight": [*classes], "head.bias": [*classes]}
