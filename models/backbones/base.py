"""What every backbone tells the model that is built on it."""

from torch import Tensor, nn


class Backbone(nn.Module):
    """`forward` maps normalised (N, 3, H, W) images to a list of feature maps, finest first."""

    channels: list[int]  # of each feature map
    strides: list[int]  # of each feature map, in input pixels
    stages: dict[str, list[str]]  # each stage's modules by name, from input to output
    # The input normalisation for RGB in 0..1. The default is ImageNet's.
    input_mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    input_std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def parts(self, path: str) -> dict[str, list[str]]:
        """Return the stages as parts to freeze, for a model that holds this backbone at `path`."""
        return {
            f"backbone.{stage}": [f"{path}.{name}" for name in names]
            for stage, names in self.stages.items()
        }


def global_average_pool(feature_maps: list[Tensor]) -> Tensor:
    """Average the coarsest feature map over its pixels, giving (N, channels) in fp32."""
    return feature_maps[-1].float().mean(dim=(2, 3))
