"""Real stamps and their `charmfeatures` descriptors, for the tests and the benchmarks."""

from functools import cache

import numpy as np
from astropy.io import fits
from PIL import Image

SIZE_PX = 122


@cache
def get_reference_extractor():
    from CharmFeatures import CharmFeatures  # installed by `make install-charmfeatures`

    return CharmFeatures(forking_executor=False, forking_gabor=False, forking_haralick=False)


def compute_reference_descriptors(images):
    return np.array(
        [
            get_reference_extractor().get_features(image.astype(np.float64)).copy()
            for image in images
        ]
    )


def matches_reference(actual, expected):
    """Return where `actual` is within 0.1% of `expected`, allowing for rounding errors at zero."""
    return np.isclose(actual, expected, rtol=1e-3, atol=1e-12)


def load_real_stamps(data_directory, name, indices):
    """Return the stamps at `indices` of the data set `name`, as (n, 122, 122) float32 in [0, 1]."""
    directory = data_directory / "galaxies"
    if name in ("gz2", "efigi"):
        paths = sorted((directory / name / "images").glob("*.jpg"))
        images = [
            Image.open(paths[index]).convert("L").resize((SIZE_PX, SIZE_PX)) for index in indices
        ]
        return np.array(images, np.float32) / 255
    if name == "cosmos":
        path = directory / "stamps/cosmos_f814w/real_galaxy_images_extension.fits"
        return np.array([_crop_or_enlarge(fits.getdata(path, index)) for index in indices])
    pattern = {"egs": "egs_acs_i/*.fits", "udf": "udf_f814w/*_sci.fits"}[name]
    paths = sorted((directory / "stamps").glob(pattern))
    return np.array([_crop_or_enlarge(fits.getdata(paths[index])) for index in indices])


def _crop_or_enlarge(pixels):
    """Centre-crop or enlarge `pixels` to `SIZE_PX`, and scale it to [0, 1]."""
    image = Image.fromarray(pixels.astype(np.float32))
    if min(image.size) >= SIZE_PX:
        left, top = ((length - SIZE_PX) // 2 for length in image.size)
        image = image.crop((left, top, left + SIZE_PX, top + SIZE_PX))
    stamp = np.asarray(image.resize((SIZE_PX, SIZE_PX)))
    return (stamp - stamp.min()) / np.ptp(stamp)
