# @package _global_
# For train.py: 5 jobs over the learning rate.
defaults:
  - override /model: compact

find_lr: false

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.lr: 1e-4,3e-4,1e-3,2e-3,5e-3
