"""torchvision's RetinaNet with its own AP. From this folder: halfstep train model=retinanet"""

import torch
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import box_iou

import halfstep


def rectangles(count, seed):
    """A dataset in torchvision's form, whose images differ in size and in their number of boxes."""
    torch.manual_seed(seed)
    samples = []
    for _ in range(count):
        image = torch.rand(3, *torch.randint(64, 96, (2,))) / 4
        starts = torch.randint(0, 24, (int(torch.randint(1, 4, ())), 2))
        boxes = torch.cat([starts, starts + torch.randint(24, 40, starts.shape)], dim=1)
        labels = torch.randperm(3)[: len(boxes)]
        for (x0, y0, x1, y1), label in zip(boxes, labels, strict=True):
            image[label, y0:y1, x0:x1] = 1  # The class is the colour.
        samples.append((image, {"boxes": boxes.float(), "labels": labels}))
    return samples


class Retina(halfstep.Model):
    def __init__(self, num_classes, size):
        super().__init__()
        options = {"weights": None, "norm_layer": torch.nn.BatchNorm2d, "trainable_layers": 5}
        backbone = resnet_fpn_backbone(backbone_name="resnet18", **options)
        self.net = RetinaNet(backbone, num_classes, size, size, fixed_size=(size, size))

    def losses(self, batch):
        images, targets = batch  # lists, with one entry per image
        means = self.net(images, targets)
        return halfstep.Losses({k: len(images) * v.float() for k, v in means.items()}, len(images))

    def evaluation_step(self, batch):
        images, targets = batch
        return list(zip(self.net(images), targets, strict=True))

    def evaluation_metrics(self, outputs):
        """AP at IoU 0.5, over all classes together: the mean of the precision at each hit."""
        ranked, boxes = [], 0
        for found, target in (pair for batch in outputs for pair in batch):
            overlaps = box_iou(found["boxes"], target["boxes"])
            overlaps *= found["labels"][:, None] == target["labels"]
            for score, row in zip(found["scores"].tolist(), overlaps, strict=True):  # best first
                ranked.append((score, is_hit := bool(row.max() >= 0.5)))
                overlaps[:, row.argmax()] *= not is_hit  # A box can only be found once.
            boxes += len(target["boxes"])
        hits = torch.tensor([float(is_hit) for _, is_hit in sorted(ranked, reverse=True)])
        return {"ap50": (hits * hits.cumsum(0) / torch.arange(1, len(hits) + 1)).sum() / boxes}
