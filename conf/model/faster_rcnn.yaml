# @package _global_
defaults:
  - override /data: detection
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  name: faster_rcnn
  optimizer: adamw
  lr: {sgd: 0.005, adamw: 0.0003, fine_tuning: 1}
  sampled_anchors: 256
  nms_iou: 0.5
  max_detections: 100
  # These scale with image_size, and reach torchvision's values at 800 px.
  anchor_sizes: null
  train_proposals: null
  test_proposals: null
  sampled_rois: null
  on_own_data: {image_size: 800, batch_size: 2, epochs: 26, backbone: resnet50}
  on_generated_data: {image_size: 96, batch_size: 4, epochs: 2, backbone: resnet18}
