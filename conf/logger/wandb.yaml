# Weights & Biases.
_target_: lightning.pytorch.loggers.WandbLogger
project: ${oc.env:WANDB_PROJECT,anomaly} # W&B project
entity: null # W&B team; null is your default
group: null # W&B group; null groups the jobs of a sweep
run_name: null # W&B run name; null is the end of the run directory's path
tags: [] # W&B tags
offline: false # log without an account or network, and upload later with `wandb sync`
