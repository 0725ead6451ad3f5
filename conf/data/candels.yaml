# The Hubble paper's five CANDELS fields, downloaded on first use.
name: candels
_target_: anomaly.hst.datamodules.candels.CandelsData
default_model: {train: combined, detect: morphology}
example_files: cutouts
own_files: mosaic
fields: [cosmos, uds, goods-s, goods-n, egs] # one field name, or a list
folder: null # directory that holds or receives the files; null uses the cache
base_url: https://archive.stsci.edu/pub/hlsp/candels # URL of the archive or a mirror
weighted: true # also download the weight maps, which doubles the size
catalogue: null # a table of RA and Dec that replaces source extraction
threshold: 4.0 # detection threshold, in σ above the sky
min_area_px: 5 # minimum number of pixels above the threshold
join_px: null # merge connected detections within this distance; 0 disables merging; null is size / 3
size: null # stamp size in pixels; null is 122
bin_to: null # bin larger stamps to this size for the model, and do not enlarge smaller ones; null is the model's default
colour: null # false converts to grey, true repeats grey as RGB; null keeps the input's bands
clean: null # remove cosmic rays, fill saturated cores, and mark empty and duplicate stamps; null is true
