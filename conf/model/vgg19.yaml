# The sky paper's denoising autoencoder.
name: vgg19
_target_: anomaly.models.autoencoder.Autoencoder
default_detector: reconstruction
prefers: {patch_pixels: 128}
mixed_precision: true
training: {max_epochs: 96, steps_per_epoch: 500, batch_size: 32, find_lr: true}

widths: [64, 128, 256, 512, 512] # channels per block
depths: [2, 2, 4, 4, 4] # layers per block
latent_size: 128 # size of the latent vector: the paper's N
dropout: 0.05 # dropout rate between blocks
noise_std: 0.02 # standard deviation of the noise added to training patches (eq. 5)
zeroed_share: 0.5 # fraction of training pixels set to zero (eq. 5)
clean_share: 0.125 # fraction of each batch left uncorrupted; 0 in the paper
l2_weight: 5.0 # weight of the squared error in the loss (eq. 8)
kl_weight: 1.0 # weight of the Kullback-Leibler term in the loss (eq. 8)
lr: 2e-4 # initial learning rate; overriding it disables the range test

# To use another class, override its _target_ and add its arguments as sibling keys.
network:
  _target_: anomaly.models.network.VggAutoencoder # network class
  _partial_: true
loss: null # function or module of (output, target) that replaces eq. 8
optimizer:
  _target_: torch.optim.Adam # optimiser class; add its arguments as sibling keys
scheduler:
  _target_: anomaly.models.schedulers.HalveOnPlateau # scheduler class; takes patience (2)
scheduler_interval: null # step or epoch; null is step for cyclic schedulers, else epoch
