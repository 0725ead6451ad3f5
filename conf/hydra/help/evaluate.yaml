app_name: evaluate
template: |
  Evaluate a detection, and write metrics.json and report.html to its run directory.

    python evaluate.py run=runs/sky
    python evaluate.py run=runs/sky mask=ut78.fits catalogue=known.csv
    python evaluate.py run=runs/field labels=labels.csv

  run=               detection run directory
  mask=              HEALPix mask in which 1 keeps a pixel
  catalogue=         table of known objects with positions
  labels=            table with is_outlier, and id, file or a position
  completeness=true  inject anomalies into a copy of the data and measure the recovered fraction
  report=false       write only the metrics
  logger=wandb       track the run; logger.offline=true needs no network

  To print every setting, add --cfg job.
  Next: anomaly-review run=runs/sky
