# Sharpness-aware minimisation around a base optimizer, at two passes per update.
name: sam
rho: 0.05
perturb: batch
clip_norm: 10
decay_all: false # Biases and norm weights are spared.
groups: [] # such as [{parts: [backbone], lr_factor: 0.1, weight_decay: 0}]
layer_decay: null

base: null # model.optimizer; or sgd, adamw or an option of your own

# These are the base's.
lr: null
weight_decay: null
momentum: null
nesterov: null
beta2: null
eps: null
