# Your own HEALPix maps.
defaults: [sky, _self_]
name: healpix
_target_: anomaly.sky.datamodule.SkyData

maps: null # file, directory, glob or list, with one band per file
bands: null # band names, in file order; null uses FREQ, else the file name
column: null # name or number of the column to read; null is the first sky map column
frame: null # galactic, icrs or ecliptic, for files without COORDSYS; null is galactic, or an error if another file is not
ordering: null # ring or nested, to override ORDERING in the maps; null reads it and checks it against the pixels
zeros: null # missing or data; null treats zeros as missing if the map was multiplied by a mask
units: null # such as uK_CMB or MJy/sr, for all maps or per map; null reads the headers
