"""by_hand.py, ported: python with_fit.py FOLDER [KEY=VALUE ...], such as accumulation=x2."""

import sys

import torch
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

import halfstep

root, *keys = sys.argv[1:]
augment = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
train = ImageFolder(f"{root}/train", augment)
val = ImageFolder(f"{root}/val", T.Compose([T.Resize(64), T.CenterCrop(64), T.ToTensor()]))
model = resnet18(num_classes=len(train.classes))
loss = torch.nn.CrossEntropyLoss()

recipe = ["epochs=10", "batch_size=32", "optimizer=sgd", "optimizer.lr=0.02", "schedule=cosine"]
result = halfstep.fit(model, train, val, *recipe, *keys, loss=loss)
print(f"top-1 {result.metrics['top1']:.3f}")
