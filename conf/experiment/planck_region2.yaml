# @package _global_
# The sky paper's section 6, area 2: RA 12h20m to 13h40m, Dec −65° to −45°. Needs a checkpoint.
defaults:
  - override /detector: reconstruction

data:
  box_icrs: [185, 205, -65, -45]
  random_patches: 0
detector:
  error: e_max
