# @package _global_
# For detect.py: 16 jobs over q and k.
defaults:
  - override /detector: statistical

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector.q: 0.95,0.98,0.99,0.999
      detector.k: 1,2,4,8
