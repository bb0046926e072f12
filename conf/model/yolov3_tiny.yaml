# @package _global_
defaults:
  - _yolo
  - _self_

model:
  name: yolov3_tiny
  lr: {adamw: 0.002}
  on_generated_data: {image_size: 96, batch_size: 8, epochs: 4}
