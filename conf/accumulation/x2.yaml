steps: 2
auto: false
