steps: 1
