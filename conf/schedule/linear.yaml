name: linear
warmup_steps: null # a twentieth of the run, up to 1,000
final_factor: 0.01
