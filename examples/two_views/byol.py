"""BYOL, which learns from two views with no labels. From this folder: halfstep train model=byol"""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import halfstep


class Stripes:
    """Noisy stripes at one of four angles, which only the evaluation is told."""

    def __init__(self, count, augment):
        self.count, self.augment = count, augment

    def __len__(self):
        return self.count

    def __getitem__(self, index):  # halfstep has seeded the generators for this sample and epoch.
        y, x = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
        waves = torch.sin([x, y, x + y, x - y][index % 4] + 7 * torch.rand(()))
        image = torch.rand(3, 1, 1) * (1 + waves) / 3 + torch.rand(3, 32, 32) / 3
        return (self.augment(image), self.augment(image)), index % 4


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2), nn.BatchNorm2d(outputs), nn.ReLU())


class Byol(halfstep.Model):
    def __init__(self, width, momentum):
        super().__init__()
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(width)
        self.backbone = nn.Sequential(stage(3, width), stage(width, width), *pooling)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.teacher, self.momentum = copy.deepcopy(self.backbone).requires_grad_(False), momentum

    def losses(self, batch):
        views, _ = batch
        guesses = torch.cat([self.head(self.backbone(view)) for view in views]).float()
        targets = torch.cat([self.teacher(view) for view in reversed(views)]).float()
        distances = 1 - F.cosine_similarity(guesses, targets)
        return halfstep.Losses({"cosine": distances.sum()}, len(distances))

    def after_update(self, carried):  # It runs only if the update commits, so it needs no rollback.
        for slow, fast in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
            slow.lerp_(fast, 1 - self.momentum)

    def evaluation_step(self, batch):
        (view, _), labels = batch
        return F.normalize(self.backbone(view)), labels

    def evaluation_metrics(self, outputs):
        features, labels = map(torch.cat, zip(*outputs, strict=True))
        nearest = (features @ features.T).fill_diagonal_(-2).argmax(dim=1)
        return {"knn_top1": (labels[nearest] == labels).float().mean()}
