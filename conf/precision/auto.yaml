# bf16 on a GPU that has it, else fp16.
# On a CPU, bf16 for a built-in model if it is native, else fp32.
name: auto
keep_fp32: []
tf32: false
loss_scale:
  initial: 1024
  floor: 0.0625 # An update that still overflows at this scale is skipped.
  growth_interval: 500 # The scale doubles after this many updates without an overflow.
