name: sgd
weight_decay: 0.0005
