# @package _global_
# Follows the MoCo authors' CIFAR-10 demo: 82.6% kNN after 200 epochs, or 85.3% with
# model.symmetric=true. It has not been run beyond a few steps.
defaults:
  - override /data: cifar10
  - override /model: moco

experiment: moco_cifar10
epochs: 200
batch_size: 512
model: {version: 1, queue_size: 4096, key_momentum: 0.99, temperature: 0.1, norm_momentum: 0.1}
data:
  augment: {min_area: 0.08}
optimizer: {nesterov: false, clip_norm: null}
schedule: {warmup_steps: 0, final_factor: 0}
