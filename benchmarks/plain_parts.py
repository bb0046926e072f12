"""What a careful user writes around a network: a DataLoader, and a fused optimizer.

The network and its loss are halfstep's, so that only what surrounds them is compared. Faster R-CNN
is torchvision's own, with the same levels, anchors and counts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.plain_data import Boxes, Views
from halfstep.config.arguments import parse_arguments
from halfstep.config.request import read_config
from halfstep.data.dataset import ImageSplit
from halfstep.engine.device import choose_device
from halfstep.tasks.images import image_size
from halfstep.training.setup import set_up_run


class Parts(NamedTuple):
    model: nn.Module
    loader: DataLoader[Any]
    loss: Callable[[Any], Tensor]  # of a batch on the device
    optimizer: torch.optim.Optimizer
    after_step: Callable[[], object] = lambda: None
    clip_norm: float | None = 10


def build_parts(keys: list[str]) -> Parts:
    """For halfstep's own keys, so that both sides get the same recipe."""
    setup = set_up_run(read_config(parse_arguments([*keys, "data.cache=false"])))
    config, device = setup.config, choose_device(setup.config.device)
    carried: list[Tensor] = []
    model: Any = setup.model
    split, canvas = setup.dataset.splits["train"], setup.metadata.get("canvas", {})
    if config.model.name == "faster_rcnn":
        model = _torchvisions(config.model, len(setup.metadata["classes"]), canvas)

    def loss(batch: dict[str, Tensor]) -> Tensor:
        if isinstance(split, ImageSplit):
            sums, count, keys = model.losses(batch)
            carried[:] = [] if keys is None else [keys]
        elif isinstance(model, FasterRCNN):
            targets = [
                {"boxes": boxes[labels >= 0], "labels": labels[labels >= 0] + 1}
                for boxes, labels in zip(batch["boxes"], batch["labels"], strict=True)
            ]
            sums, count = model(list(batch["images"].permute(0, 3, 1, 2) / 255), targets), 1
        else:
            images = batch["images"].permute(0, 3, 1, 2) / 255
            sums, count, _ = model.compare(model(images), batch["boxes"], batch["labels"])
        mean: Tensor = sum(sums.values()) / count
        return mean

    model.to(device, memory_format=torch.channels_last).train()
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    if config.optimizer.name == "sgd":
        optimizer = torch.optim.SGD(weights, 0.01, 0.9, weight_decay=5e-4, fused=True)
    dataset: Dataset[Any]
    if isinstance(split, ImageSplit):
        dataset = Views(split, image_size(config), 2 if config.model.name == "moco" else 1)
    else:
        size = canvas["width"], canvas["height"]
        dataset = Boxes(split, size, cached="data.cache=false" not in keys)
    loader = DataLoader(
        dataset,
        config.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=config.workers,
        collate_fn=getattr(dataset, "collate", None),
        pin_memory=device.type == "cuda",
        persistent_workers=config.workers > 0,
    )
    after_step = torch.no_grad()(lambda: carried and model.after_update(carried))
    return Parts(model, loader, loss, optimizer, after_step)


def _torchvisions(settings: Any, classes: int, canvas: dict[str, int]) -> Any:
    sizes, sides = settings.anchor_sizes, (canvas["width"], canvas["height"])
    norm = nn.BatchNorm2d if settings.norm == "live" else FrozenBatchNorm2d
    backbone = resnet_fpn_backbone(
        backbone_name=settings.backbone,
        weights=None,
        norm_layer=norm,
        trainable_layers=5,
        returned_layers=[1, 2, 3, 4][5 - len(sizes) :],
    )
    return FasterRCNN(
        backbone,
        classes + 1,
        min(sides),
        max(sides),
        rpn_anchor_generator=AnchorGenerator(
            [(size,) for size in sizes], [(0.5, 1, 2)] * len(sizes)
        ),
        rpn_pre_nms_top_n_train=max(1000, settings.train_proposals),
        rpn_post_nms_top_n_train=settings.train_proposals,
        box_batch_size_per_image=settings.sampled_rois,
    )
