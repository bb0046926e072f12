# Weights & Biases. It needs the extra: pip install 'halfstep[wandb]'
name: wandb
project: null # WANDB_PROJECT, or else halfstep
entity: null
group: null
run_name: null # the run's folder
mode: null # wandb's own setting, such as WANDB_MODE
