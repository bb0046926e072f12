"""The base class of all image classifiers."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from halfstep.data.colour import to_network_input
from halfstep.engine.contract import Batch, Losses, Model


class ImageClassifier(Model):
    """`forward` takes (N, 3, H, W) RGB in 0..1, and returns (N, classes) logits."""

    def __init__(self, classes: Sequence[str], label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.classes = list(classes)
        self.label_smoothing = label_smoothing

    def losses(self, batch: Batch) -> Losses:
        return self.compare(self.logits(batch["images"][:, 0]), batch["labels"])

    def logits(self, images: Tensor) -> Tensor:
        """Map (N, H, W, 3) uint8 images to (N, classes) fp32 logits."""
        pixels = to_network_input(images)
        logits: Tensor = self(pixels if self._channels_last else pixels.contiguous())
        return logits.float()

    def compare(self, logits: Tensor, labels: Tensor) -> Losses:
        total = F.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=self.label_smoothing
        )
        return Losses({"class": total}, len(labels))
