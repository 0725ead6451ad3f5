# @package _global_
# The sky paper's settings, for train.py and for detect.py with the checkpoint.
defaults:
  - override /data: planck
  - override /model: vgg19

data:
  smooth_deg: 0.15
  galactic_cut_deg: 5.0
  patch_deg: 2.0
  patch_pixels: 128
  scaling: paper
  random_patches: 10240

# 100 × 480 × 32 = 1,536,000 patches, on any number of ranks that divides 480.
trainer:
  max_epochs: 100
stream:
  steps_per_epoch: 480
  batch_size: 32
callbacks:
  early_stopping: null

# The flag counts of the paper's Table 2.
presets:
  statistical: {count: 200}
  dbscan: {count: 210, exclude_overlaps: false}
  reconstruction: {M: 300, error: e_r}
