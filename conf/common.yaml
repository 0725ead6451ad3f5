output_dir: null # run directory, or the parent of a sweep's runs; null creates one in runs/
overwrite: false # replace a different run in output_dir
cache_dir: null # cache directory; null is $ANOMALY_CACHE, else the user cache directory
workers: auto # data loader processes per rank; auto is up to 4 when training on a GPU, else 0; device cuts sky patches on the GPU
metric: null # metric that a sweep plots and Optuna optimises; see docs/sweeps.md
top: 400 # number of candidates to list

# With any of these, a detection is evaluated, and a training is followed by an evaluated detection.
mask: null # for evaluation: a HEALPix mask in which 1 keeps a pixel
catalogue: null # for evaluation: a table of known objects with positions
labels: null # for evaluation: a table with `is_outlier`, and `id`, `file` or a position

hydra:
  run:
    dir: . # output_dir is created only after the settings are validated
  sweep:
    dir: . # as for run.dir
    subdir: ${hydra.job.num}
  # run.json records the settings, after output_dir has been checked.
  output_subdir: null
  job:
    chdir: false
  hydra_logging:
    formatters:
      simple:
        format: "%(message)s"
