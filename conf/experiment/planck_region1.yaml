# @package _global_
# The sky paper's section 6, area 1: RA 00h to 02h, Dec −70° to −40°. Needs a checkpoint.
defaults:
  - override /detector: reconstruction

data:
  box_icrs: [0, 30, -70, -40]
  random_patches: 0
detector:
  error: e_max
