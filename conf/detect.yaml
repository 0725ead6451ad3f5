defaults:
  - common
  - _self_
  - data: auto
  - model: auto
  - detector: auto
  - trainer: default
  - logger: csv
  - experiment: null
  - override hydra/callbacks: sweep
  - override hydra/job_logging: console
  - override hydra/help: detect

checkpoint: null # training run directory, or .ckpt file
reference: null # finished detection or training whose samples these are scored against
null_maps: null # glob of simulated skies without anomalies: one directory of bands, or one file, per sky
kind: null # rank galaxies by one kind: merger, clumpy, ring, lens or other; null combines all
ranker: null # run whose fitted ranker and model to apply, from a review, learn=true or like=
like: null # rank by similarity to these ids or image files, such as [arc.fits]
learn: false # fit a ranker to `labels`; false uses them only for evaluation
evaluate: null # true also evaluates against the data set's own references, as sweeps do; false disables evaluation
report: false # also write report.html

hydra:
  job:
    name: detect
