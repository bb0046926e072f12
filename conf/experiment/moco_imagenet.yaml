# @package _global_
# Follows MoCo v2 on ImageNet: 67.5% top-1 under a linear probe after 200 epochs. It has not been
# run on ImageNet.
#   python train.py experiment=moco_imagenet data.root=my/imagenet devices=8
defaults:
  - override /model: moco

experiment: moco_imagenet
epochs: 200
batch_size: 256
image_size: 224
model: {backbone: resnet50, version: 2, queue_size: 65536, key_momentum: 0.999, temperature: 0.2}
optimizer: {lr: 0.03, weight_decay: 0.0001, nesterov: false, clip_norm: null}
schedule: {warmup_steps: 0, final_factor: 0}
evaluate_at_start: false
