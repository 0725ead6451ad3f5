# Stamps with one galaxy each, as files or array stores.
name: cutouts
_target_: anomaly.hst.datamodules.cutouts.CutoutData
default_model: {train: combined, detect: morphology}
example_files: cutouts
images: null # file, directory, glob or list of stamps (FITS, TIFF, PNG, JPEG) or array stores
catalogue: null # a table with a `file` or id column, whose positions and columns are copied to the outputs
size: null # stamp size in pixels; null is 122
bin_to: null # bin larger stamps to this size for the model, and do not enlarge smaller ones; null is the model's default
colour: null # false converts to grey, true repeats grey as RGB; null keeps the input's bands
bands: null # filters to use, or names for a cube's layers; null uses all
science: null # HDU names, HDU numbers or file names of the science images; null infers them
bad_bits: null # flag bits that mark missing data; null uses the archive's convention
key: null # name of the image array, in a store with several
pixel_type: null # pictures (already stretched) or counts (linear), for FITS, deep TIFF and arrays; null infers it
clean: null # remove cosmic rays, fill saturated cores, and mark empty and duplicate stamps; null is true
