steps: 4
auto: false
