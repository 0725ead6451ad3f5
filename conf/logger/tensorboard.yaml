# Writes to tensorboard/ in the run directory.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard
default_hp_metric: false
