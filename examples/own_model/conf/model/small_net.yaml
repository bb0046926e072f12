# @package _global_
defaults:
  - override /data: images # or detection, for a halfstep.Detector

model:
  name: small_net # this file's name
  _target_: models.small_net.SmallNet
  channels: 16 # passed to the constructor, as any other key of yours is
  lr: {sgd: 0.05, adamw: 0.003}
