# The default for sky maps: matched filters for points, blobs, lines, edges, rings and textures of
# any spectrum, from the maps' resolution to 20°. Its samples are the detected objects.
name: multiscale
_target_: anomaly.models.multiscale.model.MultiscaleFilters
default_detector: significance
training: {max_epochs: 4, steps_per_epoch: 12, batch_size: 2, find_lr: false} # batch_size counts the tiles of each size
unread_data_keys:
  [scaling, patch_deg, patch_beams, patch_pixels, interpolation, stride, random_patches, merge_beams]

lr: 0.2 # initial learning rate
optimizer:
  _target_: torch.optim.Adam # optimiser class; add its arguments as sibling keys
scheduler: # the tail estimates need a low final learning rate to converge
  _target_: anomaly.models.schedulers.DecayAndHalve # scheduler class; lowers the learning rate by 30% per epoch
scheduler_interval: null # step or epoch; null is step for cyclic schedulers, else epoch
