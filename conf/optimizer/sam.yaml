name: sam
base: null # the model's own
rho: 0.05
perturb: batch
