name: step
warmup_steps: null # a twentieth of the run, up to 1,000
milestones: [0.8, 0.9] # fractions of the run
gamma: 0.1
