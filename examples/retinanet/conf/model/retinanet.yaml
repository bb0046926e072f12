# @package _global_
model:
  name: retinanet
  _target_: retinanet.Retina
  num_classes: 3
  size: 64 # RetinaNet resizes every image to this, so that no padding depends on the micro-batch.
data:
  train: {_target_: retinanet.rectangles, count: 200, seed: 0}
  val: {_target_: retinanet.rectangles, count: 40, seed: 1}
batch_size: 8
epochs: 4
