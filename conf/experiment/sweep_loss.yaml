# @package _global_
# For train.py: 6 jobs over the loss weights. These rescale the loss, so the metric is its L2 term.
defaults:
  - override /model: compact

metric: val_l2

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.l2_weight: 1.0,5.0
      model.kl_weight: 0.0,1.0,5.0
