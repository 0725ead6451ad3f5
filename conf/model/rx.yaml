# The multiscale RX filter, a classical baseline. Needs no training.
name: rx
_target_: anomaly.models.rx.RX
default_detector: significance
prefers: {scaling: linear, interpolation: bilinear, patch_beams: 36, patch_pixels: 72, stride: 0.3333}

scales: 4 # number of band-pass filters, an octave apart from the working resolution
