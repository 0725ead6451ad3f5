# @package _global_
# For detect.py: 15 jobs over the model-independent detectors, each with its own grid.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      detector: statistical,dbscan,neighbor,lof,iforest
      detector.q: 0.98,0.999
      detector.k: 1,4,8
      detector.m: 3,10,20
      detector.M: 50,100,200 # used if you add reconstruction to the detectors
      detector.R: 1,5,10,20
