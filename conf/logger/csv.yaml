# Writes training curves to logs/ in the run directory. This also happens with any other logger.
_target_: lightning.pytorch.loggers.CSVLogger
