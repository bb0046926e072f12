# @package _global_
model:
  name: byol
  _target_: byol.Byol
  width: 32
  momentum: 0.99
  lr: {sgd: 0.05, adamw: 0.003}
data:
  train:
    _target_: byol.Stripes
    count: 512
    augment:
      _target_: torchvision.transforms.v2.Compose
      transforms:
        - {_target_: torchvision.transforms.v2.RandomResizedCrop, size: 32, scale: [0.5, 1]}
        - {_target_: torchvision.transforms.v2.RandomChannelPermutation}
        - {_target_: torchvision.transforms.v2.ColorJitter, brightness: 0.6, saturation: 0.9}
  val:
    _target_: byol.Stripes
    count: 64
    augment: {_target_: torch.nn.Identity}
ema: {enabled: false} # The teacher is an average already.
evaluate_at_start: true
