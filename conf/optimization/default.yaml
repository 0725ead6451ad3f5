# For a trainable model whose own config omits these keys.
optimizer:
  _target_: torch.optim.Adam
scheduler:
  _target_: anomaly.models.schedulers.HalveOnPlateau
