# A small self-supervised network, trained on your galaxies.
name: encoder
_target_: anomaly.models.encoder.model.Encoder
default_detector: neighbor
prefers: {bin_to: 75}
training: {max_epochs: 10, steps_per_epoch: 100, batch_size: 32}

width: 16 # channels in the first layer; later layers have up to four times as many
latent_size: 128 # number of features
contrastive_weight: 0.2 # weight of the contrastive loss
lr: 3e-3 # peak learning rate
optimizer:
  _target_: torch.optim.AdamW # optimiser class; add its arguments as sibling keys
  weight_decay: 0.02 # AdamW weight decay
scheduler:
  _target_: anomaly.models.schedulers.WarmAndFall # scheduler class; takes warm_steps and falling_share
scheduler_interval: null # step or epoch; null is step for this scheduler
