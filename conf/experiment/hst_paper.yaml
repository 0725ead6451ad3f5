# @package _global_
# The Hubble paper's search: Shamir (2021), arXiv:2101.02623.
defaults:
  - override /data: candels
  - override /model: charm
  - override /detector: neighbor

data:
  size: 122
  colour: false
  clean: false
top: 1100

# The paper keeps every SExtractor detection, so merging is disabled.
presets:
  candels: {threshold: 4.0, join_px: 0}
  mosaic: {threshold: 4.0, join_px: 0}
  neighbor: {R: 10}
