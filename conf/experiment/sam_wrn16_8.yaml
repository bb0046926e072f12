# @package _global_
# Follows WRN-16-8 on CIFAR-10 in davda54/sam, whose errors are 3.20% with SGD, 2.86% with SAM and
# 2.55% with ASAM. This has no Cutout, and has not been run beyond a few steps.
defaults:
  - override /data: cifar10
  - override /optimizer: sam
  - override /schedule: step
  - override /model: classifier

experiment: sam_wrn16_8
epochs: 200
batch_size: 128
model: {backbone: wrn16_8, optimizer: sgd, label_smoothing: 0.1}
data:
  augment: {min_area: 1, shift: 0.125}
optimizer: {lr: 0.1, nesterov: false, clip_norm: null}
schedule: {warmup_steps: 0, milestones: [0.3, 0.6, 0.8], gamma: 0.2}
