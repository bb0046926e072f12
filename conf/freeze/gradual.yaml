# The head learns at once; the other parts follow evenly, from the output down.
name: gradual
until_epoch: null # half the run
