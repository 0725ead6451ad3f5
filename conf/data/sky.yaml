# Shared by healpix, planck and sky_demo. For a null key, the value comes from the checkpoint, else
# from the model's `prefers`, else from the default in its comment.
default_model: {train: multiscale, detect: multiscale}
own_files: healpix
scan_keys: [stride, random_patches, box_icrs, box_galactic, merge_beams, shapes, exclude_arcmin]

mask: null # HEALPix mask in which 1 keeps a pixel, applied in training and detection
exclude: null # catalogue of sources to mask
exclude_arcmin: null # mask radius around each excluded source; null is 1.5 beams, and at least 9′ and 2.5 pixels
stokes: null # I, or IQU to search polarisation too; null is I
beams_arcmin: null # beam FWHM of each map, in file order; null uses Planck's beams for Planck bands
shapes: null # shapes to list, among point, blob, line, edge, ring and texture; null lists all

# The remaining keys configure patches. Of these, multiscale reads only galactic_cut_deg, the boxes,
# seed, and smooth_deg as its minimum search size.
smooth_deg: null # minimum search size; for patch models, the smoothing FWHM, where null is 0.15 or 2.5 pixels if wider
galactic_cut_deg: null # degrees to exclude on each side of the Galactic plane; null is 5
scaling: null # patch value scaling: paper (eqs. 1 to 3) or linear; null is the model's default
patch_deg: null # patch side in degrees; null is patch_beams × smooth_deg
patch_beams: null # patch side in units of smooth_deg; null is the model's default, else 13.33
patch_pixels: null # patch side in pixels; null is the model's default, else 32
interpolation: null # patch interpolation: nearest or bilinear; null is the model's default, else nearest

stride: null # patch spacing as a fraction of the side; null is the model's default, else 0.5
random_patches: null # number of random patches to score; null or 0 scans a grid
box_icrs: null # search region [RA min, RA max, Dec min, Dec max] in degrees; patches are four times as dense
box_galactic: null # search region [l min, l max, b min, b max] in degrees
merge_beams: null # merge patch peaks within this distance, in units of smooth_deg; null is 6.67
seed: null # seed of the random patches and the simulation; null is 0
