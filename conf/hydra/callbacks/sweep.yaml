# Prepares a multirun, and writes its table afterwards.
sweep:
  _target_: anomaly.cli.SweepHook
