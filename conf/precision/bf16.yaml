# bf16 has the range of fp32, so it needs no loss scaling.
name: bf16
keep_fp32: []
tf32: false
