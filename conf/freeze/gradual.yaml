# The head trains from the start. The other parts unfreeze at even intervals, output side first.
name: gradual
until_epoch: null # half the run
stages: []
lr_factor: 1 # for weights that have been unfrozen
warmup_steps: null # the schedule's, up to 100
