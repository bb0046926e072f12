name: fp16
keep_fp32: []
tf32: false
loss_scale:
  initial: 1024
  floor: 0.0625 # An update that still overflows at this scale is skipped.
  growth_interval: 500 # The scale doubles after this many updates without an overflow.
