# The sky paper's autoencoder, sized for a CPU.
defaults: [vgg19, _self_]
name: compact
prefers: {patch_pixels: 32}
mixed_precision: false
training: {max_epochs: 12, steps_per_epoch: 100}

widths: [16, 32, 64]
depths: [1, 1, 1]
dropout: 0.0
lr: 1e-3
