# @package _global_
# Follows MoCo's linear evaluation, by which v2 scores 67.5% top-1 on ImageNet. It has not been run
# on ImageNet. The rate suits MoCo's ResNet-50 features; try others on other features.
#   python train.py experiment=linear_probe weights=outputs/MOCO_RUN data.root=my/imagenet
defaults:
  - override /freeze: backbone
  - override /optimizer: sgd
  - override /schedule: step
  - override /model: classifier

experiment: linear_probe
epochs: 100
batch_size: 256
model: {label_smoothing: 0}
data:
  augment: {min_area: 0.08}
optimizer: {lr: 30, weight_decay: 0, nesterov: false, clip_norm: null}
schedule: {warmup_steps: 0, milestones: [0.6, 0.8]}
