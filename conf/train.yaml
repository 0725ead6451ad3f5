defaults:
  - common
  - _self_
  - data: auto
  - model: auto
  - detector: auto
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: null
  - override hydra/callbacks: sweep
  - override hydra/job_logging: console
  - override hydra/help: train

# A null uses the model's default.
seed: 0 # seed of the initial weights and the data order
ckpt_path: null # last.ckpt to resume from, or best.ckpt to initialise the weights from
find_lr: null # set the initial learning rate by a range test; null is the model's default, or false if model.lr is set
checkpoint_minutes: 2 # interval between writes of last.ckpt, which is also written after each epoch
background_checkpoints: false # write checkpoints from a copy on a thread, while training continues
trainer: # accepts any other argument of Lightning's Trainer
  _target_: lightning.pytorch.Trainer # trainer class; add any of its arguments, such as trainer.max_time
  strategy: auto # auto is DDP on several devices
  max_epochs: null # number of epochs; null is the model's default
  log_every_n_steps: 10 # logging interval, in steps
  num_sanity_val_steps: 0 # validation batches to run before training
  enable_model_summary: false # true prints the layers and their parameter counts
  compile: auto # torch.compile, with CUDA graphs on a GPU; auto compiles the built-in autoencoder on one GPU, from 5,000 steps
stream:
  batch_size: null # images per batch and rank; null is the model's default
  steps_per_epoch: null # batches per epoch, divided among the ranks; null gives each rank the model's default
  validation_steps: 8 # batches per validation

hydra:
  job:
    name: train
