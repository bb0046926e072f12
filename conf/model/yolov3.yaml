# @package _global_
defaults:
  - _yolo
  - _self_

model:
  name: yolov3
  on_generated_data: {image_size: 64, batch_size: 8, epochs: 4}
