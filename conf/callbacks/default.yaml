# The learning-rate range test and early stopping.
lr_finder:
  _target_: anomaly.training.lr_finder.RateFinder # range test callback, which runs if find_lr is true
  min_lr: 1e-6 # lowest learning rate to test
  max_lr: 5e-3 # highest learning rate to test; the paper's network collapses from 0.01
  steps: 60 # number of learning rates to test
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping # early stopping callback
  monitor: val/loss # metric to monitor
  patience: 15 # validations without improvement before stopping
  check_finite: false # also stop at a non-finite validation loss
  check_on_train_epoch_end: false # false checks after each validation
