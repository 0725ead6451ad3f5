# The 2,895 WND-CHARM descriptors of each band (docs/descriptors.md). Needs no training.
name: charm
_target_: anomaly.models.charm.model.Charm
default_detector: neighbor
prefers: {colour: false}
