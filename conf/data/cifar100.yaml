# Downloaded by torchvision into data.root, or else ~/.cache/halfstep.
name: cifar100
root: null
