steps: 8
auto: false
