steps: 2
