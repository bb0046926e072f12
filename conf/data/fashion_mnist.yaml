# Downloaded by torchvision into data.root, or else ~/.cache/halfstep.
defaults:
  - images
  - _self_

name: fashion_mnist
