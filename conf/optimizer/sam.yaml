# Sharpness-aware minimisation around a base optimizer, at two passes per update.
name: sam
rho: 0.05
perturb: batch
clip_norm: 10

base: null # model.optimizer
lr: null # the base's
weight_decay: null # the base's
momentum: 0.9
nesterov: true # for sgd
beta2: 0.99 # for adamw
