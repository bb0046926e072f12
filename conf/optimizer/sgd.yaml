name: sgd
lr: null # model.lr.sgd
momentum: 0.9
nesterov: true
weight_decay: 0.0005 # not on biases or norm weights
clip_norm: 10
