name: adamw
lr: null # model.lr.adamw
momentum: 0.9 # beta1
beta2: 0.99 # Lower than PyTorch's 0.999, which adapts too slowly in a short run.
weight_decay: 0.05 # not on biases or norm weights
clip_norm: 10
