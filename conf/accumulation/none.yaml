steps: 1
auto: false
