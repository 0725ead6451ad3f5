# The sky paper's autoencoder reconstruction error.
name: reconstruction
_target_: anomaly.detectors.reconstruction.Reconstruction
M: null # number of samples to flag; null is 2%
error: e_max # e_max (largest pixel error) or e_r (the paper's mean squared error)
