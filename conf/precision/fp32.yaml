name: fp32
tf32: false # true is faster on a GPU, but rounds convolutions to 10 bits of mantissa
