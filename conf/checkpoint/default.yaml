every_epochs: auto # at each evaluation
every_minutes: 15
keep: 2
