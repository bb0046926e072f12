# Downloaded by torchvision into data.root, or else ~/.cache/halfstep.
name: cifar10
root: null
