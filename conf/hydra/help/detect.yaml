app_name: detect
template: |
  Score sky objects, patches or galaxies, and write the most anomalous to candidates.csv.

    python detect.py checkpoint=runs/model output_dir=runs/sky
    python detect.py data=mosaic data.images=field.fits
    python detect.py data=cutouts data.images=stamps/ model=charm detector=neighbor
    python detect.py -m checkpoint=runs/model detector=dbscan detector.m=5,20     # a sweep

  checkpoint=       training run directory, which supplies the data and model
  reference=        finished run to score a few new samples against
  data=             sky_demo, healpix, planck; hst_demo, mosaic, cutouts, candels
  model=            without a checkpoint: rx, morphology, charm, pretrained
  detector=         statistical (q, k), dbscan (eps, m), reconstruction (M), neighbor (R),
                    lof, iforest; the default depends on the model
  experiment=       planck_paper, hst_paper, sweep_detectors, sweep_<detector>
  kind=             rank galaxies by one kind: merger, clumpy, ring, lens or other
  top=              number of candidates to list
  output_dir=       run directory; overwrite=true replaces a different run in it
  mask=, catalogue=, labels=
                    also evaluate the run; report=true writes report.html
  learn=true        fit a ranker to labels=
  ranker=           apply another run's fitted ranker and model
  like=             rank by similarity to these ids or image files
  trainer.devices=  GPUs per node, or CPU ranks
  logger=wandb      track the run; logger.offline=true needs no network
  hydra/launcher=   slurm submits the job; parallel runs a sweep's jobs concurrently

  To print every setting, specify data, model and detector, and add --cfg job.
  Next: python evaluate.py run=runs/sky
