defaults:
  - _self_
  - override hydra/callbacks: sweep
  - override hydra/job_logging: console

run: null # detection run directory; labels are saved to its labels.csv
port: null # server port; null is 8765, or a free port if that is in use
labels: null # table of existing labels to import
cache_dir: null # cache directory; null uses the run's
classes: null # class suggestions, such as [jet,arc]; for galaxies, null is the nine of Shamir (2021)
trainer:
  accelerator: null # cpu or gpu, for rendering model images; null is a GPU if the run used one

hydra:
  help:
    template: |
      Label a run's candidates in a browser. Each label re-ranks the queue.

        anomaly-review run=runs/field

        run=        detection run directory; labels are saved to its labels.csv
        port=       server port; by default 8765, or a free port if that is in use
        labels=     table of existing labels to import
        classes=    class suggestions, such as [jet,arc]; for galaxies, the nine of Shamir (2021)
        cache_dir=  cache directory; by default the run's
  run:
    dir: .
  output_subdir: null
  job:
    name: review
    chdir: false
