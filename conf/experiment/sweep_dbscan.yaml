# @package _global_
# For detect.py: 16 jobs over m and count. Each count sets eps, whose scale depends on the model.
defaults:
  - override /detector: dbscan

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector.count: 25,50,100,200
      detector.m: 3,5,10,20
