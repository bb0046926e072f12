# SAM with a perturbation relative to each weight's size, which wants a larger rho.
name: asam
base: null # the model's own
rho: 0.5
perturb: batch
