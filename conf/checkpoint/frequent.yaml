# For machines that may be taken away without a signal.
enabled: true
every_steps: null
every_epochs: 1
every_minutes: 2
keep: 3
keep_best: true
