steps: 8
