# bf16 on a GPU that has it, else fp16; fp32 on a CPU.
name: auto
