# @package _global_
# For detect.py: 10 jobs over M and error. Needs an autoencoder checkpoint.
defaults:
  - override /detector: reconstruction

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector.M: 25,50,100,200,400
      detector.error: e_max,e_r
