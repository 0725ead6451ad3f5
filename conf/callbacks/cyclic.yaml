# @package _global_
# Smith's triangular learning-rate schedule. Takes model.scheduler.period_steps (400) and low_share (0.1).
defaults:
  - default@callbacks
  - _self_

model:
  scheduler:
    _target_: anomaly.models.schedulers.TriangularCycle
