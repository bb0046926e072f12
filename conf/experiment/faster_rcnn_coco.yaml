# @package _global_
# Follows the "1x" schedule of ResNet-50 FPN on COCO, for which detectron2 publishes 37.9 AP.
# It has not been run to the end, and its ImageNet weights are not detectron2's.
#   python train.py experiment=faster_rcnn_coco data.root=my/coco
defaults:
  - override /accumulation: auto
  - override /optimizer: sgd
  - override /schedule: step
  - override /model: faster_rcnn

experiment: faster_rcnn_coco
weights: hf:timm/resnet50.a1_in1k
epochs: 12
batch_size: 16
image_size: 1088 # A 4:3 image's short side is then about 800.
optimizer: {lr: 0.02, weight_decay: 0.0001, nesterov: false}
schedule: {warmup_steps: 1000, milestones: [0.667, 0.889]}
freeze:
  stages: [{parts: [backbone.stem, backbone.layer1]}]
data:
  augment: {scale: 0.1, shift: 0, brightness: 0, contrast: 0, saturation: 0, hue: 0}
