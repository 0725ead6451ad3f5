# @package _global_
# For detect.py: 6 jobs over R.
defaults:
  - override /detector: neighbor

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector.R: 1,2,5,10,20,50
