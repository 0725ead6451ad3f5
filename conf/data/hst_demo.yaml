# A simulated Hubble mosaic with peculiar galaxies.
name: hst_demo
_target_: anomaly.hst.datamodules.demo.DemoData
default_model: {train: combined, detect: morphology}
example_files: cutouts
own_files: mosaic
seed: 0 # simulation seed
side_px: 5616 # mosaic size in pixels; the default gives about 1,500 sources
size: null # stamp size in pixels; null is 122
bin_to: null # bin larger stamps to this size for the model, and do not enlarge smaller ones; null is the model's default
colour: null # false converts to grey, true repeats grey as RGB; null keeps the input's bands
clean: null # remove cosmic rays, fill saturated cores, and mark empty and duplicate stamps; null is true
