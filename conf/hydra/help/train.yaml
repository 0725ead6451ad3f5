app_name: train
template: |
  Train a model on maps or galaxies, without labels. Repeating an interrupted command resumes it.

    python train.py                                               # the simulated sky
    python train.py data=healpix 'data.maps=maps/*.fits' output_dir=runs/model
    python train.py data=cutouts data.images=stamps/
    python train.py -m model=compact model.latent_size=32,128     # a sweep

  data=                sky_demo, healpix, planck; hst_demo, mosaic, cutouts, candels
  model=               multiscale, matched, combined, encoder, compact, vgg19;
                       the default depends on the data
  experiment=          planck_paper, sweep_latent, sweep_loss, sweep_rate
  output_dir=          run directory; overwrite=true replaces a different run in it
  trainer.max_epochs=  number of epochs; trainer. takes the arguments of Lightning's Trainer
  ckpt_path=           checkpoint to continue from
  model.optimizer._target_=
                       optimiser class; network, loss and scheduler work the same way
  metric=              evaluate a detection after training, such as catalogue_average_precision
  trainer.devices=     GPUs per node, or CPU ranks
  logger=              wandb or tensorboard; for wandb, logger.offline=true needs no network
  hydra/launcher=      slurm submits the job; parallel runs a sweep's jobs concurrently

  To print every setting, specify data and model, and add --cfg job.
  Next: python detect.py checkpoint=runs/model
