# The groups and their default choices. `halfstep train --help` lists every key.
defaults:
  - _self_
  - data: detection
  - precision: auto
  - accumulation: none
  - freeze: none
  - checkpoint: default
  - optimizer: adamw
  - schedule: cosine
  - model: yolov3 # after the groups whose defaults a model overrides
  - experiment: null

# Null is chosen once the data is known, and saved with the run.
epochs: null
batch_size: null
image_size: null
