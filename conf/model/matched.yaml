# Matched filters on overlapping patches, for blobs, lines, edges, rings and textures of any
# spectrum. Learns the background's covariance, local variance and tails.
name: matched
_target_: anomaly.models.matched.model.MatchedFilters
default_detector: significance
prefers: {scaling: linear, interpolation: bilinear, patch_beams: 36, patch_pixels: 72, stride: 0.3333}
training: {max_epochs: 8, steps_per_epoch: 50, batch_size: 8, find_lr: false}

sizes_beams: [0.7, 1.6, 2.8, 4.6, 7.0] # FWHMs of the round templates before smoothing, in units of smooth_deg
lr: 0.1 # initial learning rate
optimizer:
  _target_: torch.optim.Adam # optimiser class; add its arguments as sibling keys
scheduler: # the tail estimates need a low final learning rate to converge
  _target_: anomaly.models.schedulers.DecayAndHalve # scheduler class; lowers the learning rate by 30% per epoch
scheduler_interval: null # step or epoch; null is step for cyclic schedulers, else epoch
