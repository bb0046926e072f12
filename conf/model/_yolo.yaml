# @package _global_
# What the YOLOs share.
defaults:
  - override /data: detection
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  optimizer: adamw
  lr: {sgd: 0.02, adamw: 0.001}
  on_own_data: {image_size: 416, batch_size: 8, epochs: 100}
