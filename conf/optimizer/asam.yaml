# SAM with a perturbation relative to each weight's size, which needs a larger rho.
defaults:
  - sam
  - _self_

name: asam
rho: 0.5
