# Galaxy morphology measures. Needs no training.
name: morphology
_target_: anomaly.models.morphology.Morphology
default_detector: peculiarity
prefers: {bin_to: 75}
