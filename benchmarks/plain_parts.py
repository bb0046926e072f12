"""What a careful user writes around a network: torchvision's transforms, and a DataLoader.

The network and its loss are halfstep's, so that only what surrounds them is compared. Faster R-CNN
is torchvision's own, with the same levels, anchors and counts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms as pil_transforms
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms import v2

from halfstep.config.arguments import parse_arguments
from halfstep.config.request import read_config
from halfstep.data.batches import NO_OBJECT
from halfstep.data.dataset import ImageSplit, Split
from halfstep.data.image_files import Size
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


def moco_transform(size: int) -> Callable[[Image.Image], Tensor]:
    steps = [
        pil_transforms.RandomResizedCrop(size, scale=(0.2, 1)),
        pil_transforms.RandomHorizontalFlip(),
        pil_transforms.RandomApply([pil_transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        pil_transforms.RandomGrayscale(0.2),
        pil_transforms.PILToTensor(),
    ]
    transform: Callable[[Image.Image], Tensor] = pil_transforms.Compose(steps)
    return transform


class _TwoViews(Dataset[dict[str, Tensor]]):
    """From images decoded once, as torchvision's CIFAR-10 holds them."""

    def __init__(self, split: ImageSplit, size: int) -> None:
        self.images = [split.images.read(at, Size(size, size)) for at in range(len(split))]
        self.transform = moco_transform(size)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {
            "images": torch.stack(
                [self.transform(self.images[index]).permute(1, 2, 0) for _ in range(2)]
            )
        }


class _Boxes(Dataset[tuple[Tensor, dict[str, Tensor]]]):
    def __init__(self, split: Split, height: int, width: int) -> None:
        self.split = split
        steps = [
            v2.Resize((height, width)),
            v2.RandomAffine(0, (0.1, 0.1), (0.83, 1.2), fill=128),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.2, 0.2, 0.3, 0.015),
            v2.SanitizeBoundingBoxes(),
        ]
        self.transform = v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        image, objects = (
            decode_image(str(self.split.images.path(index)), mode="RGB"),
            self.split.targets(index),
        )
        boxes = tv_tensors.BoundingBoxes(
            torch.tensor(objects.boxes), format="XYXY", canvas_size=image.shape[1:]
        )
        image, target = self.transform(
            image, {"boxes": boxes, "labels": torch.tensor(objects.labels)}
        )
        return image, {name: each.as_subclass(Tensor) for name, each in target.items()}


def _collate_boxes(samples: list[tuple[Tensor, dict[str, Tensor]]]) -> dict[str, Tensor]:
    images, targets = zip(*samples, strict=True)
    padded = {
        name: pad_sequence([each[name] for each in targets], True, value)
        for name, value in (("boxes", 0), ("labels", NO_OBJECT))
    }
    return {"images": torch.stack(images), **padded}


def build_parts(keys: list[str]) -> Parts:
    """For halfstep's own keys, so that both sides get the same recipe."""
    setup = set_up_run(read_config(parse_arguments([*keys, "data.cache=false"])))
    config, device = setup.config, choose_device(setup.config.device)
    carried: list[Tensor] = []
    model: Any = setup.model
    split = setup.dataset.splits["train"]
    if config.model.name == "faster_rcnn":
        model = _torchvisions(
            config.model, len(setup.metadata["classes"]), setup.metadata["canvas"]
        )

    def loss(batch: dict[str, Tensor]) -> Tensor:
        if isinstance(split, ImageSplit):
            sums, count, keys = model.losses(batch)
            carried[:] = [keys]
        elif isinstance(model, FasterRCNN):
            targets = [
                {"boxes": boxes[labels >= 0], "labels": labels[labels >= 0] + 1}
                for boxes, labels in zip(batch["boxes"], batch["labels"], strict=True)
            ]
            sums, count = model(list(batch["images"] / 255), targets), 1
        else:
            images = batch["images"].contiguous(memory_format=torch.channels_last) / 255
            sums, count, _ = model.compare(model(images), batch["boxes"], batch["labels"])
        mean: Tensor = sum(sums.values()) / count
        return mean

    model.to(device, memory_format=torch.channels_last).train()
    weights, workers = (
        [each for each in model.parameters() if each.requires_grad],
        config.workers or 0,
    )
    if isinstance(split, ImageSplit):
        dataset: Dataset[Any] = _TwoViews(split, image_size(config))
        optimizer: torch.optim.Optimizer = torch.optim.SGD(
            weights, 0.01, 0.9, weight_decay=5e-4, fused=True
        )
    else:
        dataset = _Boxes(
            split, setup.metadata["canvas"]["height"], setup.metadata["canvas"]["width"]
        )
        optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    collate: Any = default_collate if isinstance(split, ImageSplit) else _collate_boxes
    loader = DataLoader(
        dataset,
        config.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        persistent_workers=workers > 0,
    )
    return Parts(
        model,
        loader,
        loss,
        optimizer,
        torch.no_grad()(lambda: carried and model.after_update(carried)),
    )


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
