# Concatenates the features and statistics of several models.
# A member's settings go under its name, as in model.pretrained.side=98.
name: combined
_target_: anomaly.models.combined.Combined
members: [morphology, encoder] # model names; the first selects the default detector
