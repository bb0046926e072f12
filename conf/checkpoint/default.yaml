enabled: true
every_steps: null
every_epochs: auto # at each evaluation
every_minutes: 15
keep: 2
keep_best: true
