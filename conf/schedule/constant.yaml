name: constant
warmup_steps: null # a twentieth of the run, up to 1,000
