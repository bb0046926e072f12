# @package _global_
# A starting point for thousands of images on a GPU: darknet's batch, SGD and strong augmentation.
# It has not been run to the end.
#   python train.py experiment=yolov3_long data.root=my/voc
defaults:
  - override /accumulation: auto
  - override /optimizer: sgd
  - override /model: yolov3

experiment: yolov3_long
epochs: 200
batch_size: 64
data:
  augment: {mosaic: 0.5, scale: 0.5, brightness: 0.4, saturation: 0.6}
