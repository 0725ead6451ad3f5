defaults:
  - logger: csv
  - override hydra/callbacks: sweep
  - override hydra/job_logging: console
  - override hydra/help: evaluate
  - _self_

run: null # detection run directory, which also receives the results
cache_dir: null # cache directory; null uses the run's
trainer:
  accelerator: null # cpu or gpu; null uses the CPU if the run requested it

# Evaluation references. Each defaults to the run's, else to the data set's own.
mask: null # HEALPix mask in which 1 keeps a pixel, such as UT78
catalogue: null # table of known objects with positions
labels: null # table with `is_outlier`, and `id`, `file` or a position

p: 0.2 # masked fraction above which a patch counts as masked
radius_arcsec: null # catalogue match radius; null depends on the data
column: null # numeric column to plot candidate fractions against; null uses a redshift column, else flux
report: true # write report.html and figures/
gallery: 1100 # maximum number of candidates in the report

completeness: false # inject anomalies into a copy of the data and measure the recovered fraction
strengths: [2, 4, 8, 16, 32] # peaks of the injected anomalies, in units of the local noise
repeats: null # number of injected copies; null is up to 5, until each strength has 20 anomalies

hydra:
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f} # with -m, for sweep.csv
    subdir: ${hydra.job.num}
  output_subdir: null
  job:
    name: evaluate
    chdir: false
