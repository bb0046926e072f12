# For machines that may be taken away without a signal.
every_epochs: 1
every_minutes: 2
keep: 3
