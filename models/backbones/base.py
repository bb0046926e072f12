"""What every backbone tells the model that is built on it."""

from torch import Tensor, nn

TIMM_PREFIX = "timm:"


class Backbone(nn.Module):
    """`forward` maps normalised (N, 3, H, W) images to a list of feature maps, finest first."""

    channels: list[int]  # of each feature map
    strides: list[int]  # of each feature map, in input pixels
    stages: dict[str, list[str]]  # each stage's modules by name, from input to output
    # The input normalisation for RGB in 0..1. The default is ImageNet's.
    input_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    input_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    published_size: int | None = None  # the image size that its tensors' shapes may depend on

    def pooled(self, images: Tensor) -> Tensor:
        """Map normalised images to (N, channels[-1]) fp32 features, for a linear head."""
        coarsest: Tensor = self(images)[-1]
        return coarsest.float().mean(dim=(2, 3))

    def published_module(self) -> nn.Module:
        """Return the module whose tensors have the names that other libraries know."""
        return self

    def resized(self, name: str, tensor: Tensor) -> Tensor:
        """Adapt a file's tensor to this backbone's image size, if its shape depends on that."""
        return tensor

    def parts(self, path: str) -> dict[str, list[str]]:
        """Return the stages as parts to freeze, for a model that holds this backbone at `path`."""
        return {
            f"backbone.{stage}": [f"{path}.{name}" for name in names]
            for stage, names in self.stages.items()
        }
