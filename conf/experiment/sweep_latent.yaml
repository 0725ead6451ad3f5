# @package _global_
# For train.py: 5 jobs over the latent size.
defaults:
  - override /model: compact

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.latent_size: 16,32,64,128,256
