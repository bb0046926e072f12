"""A hand-written loop: python by_hand.py FOLDER [EPOCHS], where FOLDER holds train/ and val/."""

import sys

import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

root, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 10
augment = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
train = ImageFolder(f"{root}/train", augment)
val = ImageFolder(f"{root}/val", T.Compose([T.Resize(64), T.CenterCrop(64), T.ToTensor()]))
model = resnet18(num_classes=len(train.classes))
loss = torch.nn.CrossEntropyLoss()

device = "cuda" if torch.cuda.is_available() else "cpu"
model.to(device)
loader = DataLoader(train, batch_size=32, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
scaler, best = torch.amp.GradScaler(device, enabled=device == "cuda"), -1
for epoch in range(epochs):
    model.train()
    for images, labels in loader:
        with torch.autocast(device, enabled=device == "cuda"):
            error = loss(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(error).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    model.eval()
    hits = 0
    with torch.no_grad():
        for images, labels in DataLoader(val, batch_size=32):
            hits += (model(images.to(device)).argmax(dim=1).cpu() == labels).sum().item()
    print(f"epoch {epoch + 1}: top-1 {hits / len(val):.3f}")
    if hits > best:
        best = hits
        torch.save(model.state_dict(), "best.pt")
