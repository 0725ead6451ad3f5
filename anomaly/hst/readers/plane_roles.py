"""Inference of a plane's role and bad-pixel bits from its header and file name."""

import functools
import operator
import re
import string
from collections.abc import Sequence
from enum import Enum

from astropy.io import fits

from anomaly.hst.readers.bands import split_words


class PlaneRole(Enum):
    """What a plane holds. If a name has several role words, as `PSF_IMAGE` does, the first wins.

    "First" refers to the order of this enumeration.
    """

    OTHER = "no sky image"
    FLAGS = "flags"
    WEIGHT = "weights"
    RMS = "RMS"
    VARIANCE = "variance"
    SCIENCE = "science"


# A map raised to this power is proportional to the noise. The first available type is used.
NOISE_POWERS = {PlaneRole.WEIGHT: -0.5, PlaneRole.RMS: 1.0, PlaneRole.VARIANCE: 0.5}

_WORDS_BY_ROLE = {
    PlaneRole.OTHER: (
        "ctx con context seg segm segmap segmentation exp expmap exptime expwt num nexp nobs "
        "coverage cov covmap depth galdepth psf psfs psfsize kernel bkg bgmod background nobkg det "
        "model blobmodel wise wisemodel wiseresid resid residual chi2 samp time area wavelength "
        "wcsdvarr d2imarr poisson rnoise flat bias dark"
    ),
    PlaneRole.FLAGS: "dq dqmask mask msk maskbits flag flags flg bpm badpix",
    PlaneRole.WEIGHT: "wht weight weights wgt wt wtmap ivar invvar ivm inversevariance",
    PlaneRole.RMS: "rms err error errors sigma std unc uncert uncertainty noise stddevuncertainty",
    PlaneRole.VARIANCE: "var variance stat varianceuncertainty",
    PlaneRole.SCIENCE: "sci science image images img data flux bgsub drz drc i2d",
}
_ROLE_BY_WORD = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words.split()}
_SUFFIX = re.compile(r"\.(fits?|fts|png|jpe?g|tiff?)(\.(gz|fz|bz2))?$")
# Each product of a Euclid tile has a prefix, a hash and a time of its own.
_EUCLID_PREFIX = re.compile(r"(?<=euc_mer_)(bgsub-mosaic|mosaic|grid|catalog)")
_EUCLID_ENDING = re.compile(r"(_tile\d+)-[0-9a-f]+_\d{8}t[\d.]+z_[\d.]+")

_LABEL_KEYS = ("UTYPE", "EXTNAME", "EXTTYPE", "DES_EXT", "IMTYPE", "IMAGETYP", "PRODTYPE")
_GENERIC_LABELS = ("", "primary", "compressed_image")

# The bits that mean "do not use". Others mark detections, halos or interpolated pixels.
_BAD_BIT_NAMES = (
    *("BAD", "SAT", "SATURATED", "NO_DATA", "UNMASKEDNAN", "UNMASKED_NAN"),  # Rubin and HSC
    *("DETECTOR", "FLAT", "DARK", "BLANK", "CTE", "LOW", "CONV.BAD"),  # Pan-STARRS
)
_NAME_AND_VALUE_KEYS = {"MSKN": "MSKM", "MSKNAM": "MSKVAL"}  # Rubin's and Pan-STARRS's prefixes
_LEGACY_SURVEYS_BITS = {"g": (2, 5), "r": (3, 6), "i": (14, 15), "z": (4, 7)}  # SATUR, ALLMASK
_DES_BITS = (0, 1, 3, 4, 6, 7, 8, 9, 10)
_HUBBLE_BITS = (0, 1, 2, 4, 7, 8, 12, 13)
_FIRST_BIT, _EVERY_BIT = 1, -1  # the first is JWST's DO_NOT_USE and Euclid's INVALID


def infer_role(words: Sequence[str]) -> PlaneRole | None:
    """Return the role of highest precedence that `words` denote, or None."""
    roles = [_ROLE_BY_WORD[word] for word in words if word in _ROLE_BY_WORD]
    return min(roles, key=list(PlaneRole).index) if roles else None


def split_file_name(name: str) -> tuple[str, ...]:
    """Split the path `name` into the words that all products of one image share."""
    name = _SUFFIX.sub("", name.lower())
    if "euc_mer_" in name:
        name = _EUCLID_ENDING.sub(r"\1", _EUCLID_PREFIX.sub("", name))
    words = split_words(name)
    # Pan-STARRS calls its variance maps `wt`.
    return tuple("var" if word == "wt" else word for word in words) if "skycell" in words else words


def read_header_label(header: fits.Header) -> str:
    """Return the keyword value that gives the HDU's role, or else its EXTNAME."""
    labels = [str(header.get(key, "")).strip() for key in _LABEL_KEYS]
    labels = ["" if label.lower() in _GENERIC_LABELS else label for label in labels]
    return next((label for label in labels if infer_role(split_words(label))), labels[1])


def read_bad_bits(header: fits.Header, primary: fits.Header) -> int | None:
    """Return the flag bits that mean no data, if the header names its bits or its mission."""
    if bad_bits := _combine_named_bits(header):
        return bad_bits
    if header.get("DES_EXT") == "MASK":
        return _make_bit_mask(_DES_BITS)
    if primary.get("TELESCOP") in ("JWST", "Euclid"):
        return _FIRST_BIT
    is_ccddata = header.get("EXTNAME") == "MASK" and header["BITPIX"] == 8 and "BUNIT" in primary
    return _EVERY_BIT if is_ccddata else None


def _combine_named_bits(header: fits.Header) -> int:
    """Return the mask of all the bits that the header gives a name in `_BAD_BIT_NAMES`."""
    masks = [1 << int(header[f"MP_{name}"]) for name in _BAD_BIT_NAMES if f"MP_{name}" in header]
    for key in header:
        if (prefix := key.rstrip(string.digits)) in _NAME_AND_VALUE_KEYS:
            value_key = key.replace(prefix, _NAME_AND_VALUE_KEYS[prefix])
            if str(header[key]).upper() in _BAD_BIT_NAMES:
                masks.append(int(header.get(value_key, 0)))
    return functools.reduce(operator.or_, masks, 0)


def get_default_bad_bits(words: Sequence[str], band: str) -> int | None:
    """Return the archive's bad bits for a plane named `words`; None for a generic "mask"."""
    by_word = {
        "maskbits": _make_bit_mask(_LEGACY_SURVEYS_BITS.get(band, ())),
        "msk": _make_bit_mask(_DES_BITS),
        "dq": _make_bit_mask(_HUBBLE_BITS),
        **dict.fromkeys(("flag", "flags", "flg"), _FIRST_BIT),
        **dict.fromkeys(("bpm", "badpix", "dqmask"), _EVERY_BIT),
    }
    return next((by_word[word] for word in words if word in by_word), None)


def _make_bit_mask(bit_indices: Sequence[int]) -> int:
    return sum(1 << int(index) for index in bit_indices)
