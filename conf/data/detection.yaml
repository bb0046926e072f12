# The dataset at data.root; without one, generated shapes.
name: detection
root: null
resize: letterbox
augment:
  flip: 0.5
  flip_vertical: 0
  scale: 0.2
  shift: 0.1
  mosaic: 0
  brightness: 0.2
  contrast: 0.2
  saturation: 0.3
  hue: 0.015
