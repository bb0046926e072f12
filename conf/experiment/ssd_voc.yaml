# @package _global_
# Follows SSD-512 on MobileNet v1 for VOC 2007+2012, for which GluonCV publishes 75.4 mAP (VOC's
# 11-point metric, from ImageNet weights, which you must supply). It has not been run to the end.
#   python train.py experiment=ssd_voc data.root=my/VOCdevkit weights=my/mobilenet.pt
defaults:
  - override /accumulation: auto
  - override /optimizer: sgd
  - override /schedule: step
  - override /model: ssd

experiment: ssd_voc
epochs: 240
batch_size: 32
image_size: 512
model:
  norm: live
  anchor_sizes: [51.2, 102.4, 189.4, 276.4, 363.52, 450.6, 492]
optimizer: {lr: 0.001, nesterov: false}
schedule: {milestones: [0.667, 0.833]}
data:
  resize: stretch
  augment: {scale: 1.5, shift: 0.25, contrast: 0.5, saturation: 0.5, hue: 0.05}
