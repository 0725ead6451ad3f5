# Large images, from which sources are extracted.
name: mosaic
_target_: anomaly.hst.datamodules.mosaic.MosaicData
default_model: {train: combined, detect: morphology}
example_files: cutouts
images: null # file, directory, glob or list; noise maps and filters are paired automatically
weights: null # inverse-variance maps, one per image
rms: null # RMS maps, instead of weights
catalogue: null # a table of RA and Dec that replaces source extraction
threshold: 4.0 # detection threshold, in σ above the sky
min_area_px: 5 # minimum number of pixels above the threshold
join_px: null # merge connected detections within this distance; 0 disables merging; null is size / 3
size: null # stamp size in pixels; null is 122
bin_to: null # bin larger stamps to this size for the model, and do not enlarge smaller ones; null is the model's default
colour: null # false converts to grey, true repeats grey as RGB; null keeps the input's bands
bands: null # filters to use, or names for a cube's layers; null uses all
science: null # HDU names, HDU numbers or file names of the science images; null infers them
bad_bits: null # flag bits that mark missing data; null uses the archive's convention
pixel_arcsec: null # pixel scale to resample stamps to; null is the median over the mosaics
pixel_type: null # pictures (already stretched) or counts (linear), for FITS, deep TIFF and arrays; null infers it
clean: null # remove cosmic rays, fill saturated cores, and mark empty and duplicate stamps; null is true
