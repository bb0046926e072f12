# Downloaded by torchvision into data.root, or else ~/.cache/halfstep.
name: fashion_mnist
root: null
