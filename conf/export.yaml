defaults:
  - _self_
  - override hydra/callbacks: sweep
  - override hydra/job_logging: console

run: null # detection run directory; the files go into its export/
top: null # number of candidates to export; null exports all
labels: null # export this table's outliers instead, such as those in a review's labels.csv
side_arcsec: null # cutout size; null is a galaxy's stamp, or five times a sky object's size
cache_dir: null # cache directory; null uses the run's
trainer:
  accelerator: cpu # an export needs no GPU

hydra:
  help:
    template: |
      Export a FITS cutout of each candidate, a VOTable, DS9 regions and a MOC of the searched area.

        anomaly-export run=runs/field top=50

        run=          detection run directory; the files go into its export/
        top=          number of candidates to export
        labels=       export this table's outliers instead, such as those in a review's labels.csv
        side_arcsec=  cutout size
  run:
    dir: .
  output_subdir: null
  job:
    name: export
    chdir: false
