"""Counts of candidates in skies without anomalies: python -m benchmarks.false_alarms_sky --help

A Gaussian sky has the spectrum of Planck's SMICA map. A dusty one is the simulator's at 100, 143
and 857 GHz, without point sources. One model is trained on the first sky of each kind. The bright
source is 1,000 times the rms between neighbouring pixels, and is itself not counted.
"""

import argparse
import itertools
import logging
import tempfile
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd
from astropy.io import fits

import anomaly
from anomaly.sky.simulator import simulate_sky
from benchmarks.quality_sky import FALSE_ALARMS, find_nearest
from benchmarks.timing import REAL_DATA_DIRECTORY

BRIGHT_SOURCE_POSITION = pd.DataFrame({"glon": [100.0], "glat": [45.0]})


def write_gaussian_sky(directory, nside, seed):
    smica = hp.read_map(REAL_DATA_DIRECTORY / "sky" / "planck" / "CMB_I_SMICA_128_R2.00.fits")
    np.random.seed(seed)  # noqa: NPY002
    directory.mkdir()
    sky = hp.reorder(hp.synfast(hp.anafast(smica, iter=0), nside), r2n=True)
    hp.write_map(directory / "band_cmb.fits", sky, nest=True, coord="G", dtype=np.float32)


def write_dusty_sky(directory, nside, seed):
    simulate_sky(directory, nside, seed, 0, [100, 143, 857], point_sources=False)


def add_bright_source(directory, nside):
    pixel = hp.ang2pix(nside, *BRIGHT_SOURCE_POSITION.iloc[0], nest=True, lonlat=True)
    with fits.open(min(directory.glob("band_*")), "update") as hdus:
        values = hdus[1].data.field(0)
        values.flat[pixel] += 1000 * np.median(np.abs(np.diff(values.ravel())))


def main():
    writers = {"gaussian": write_gaussian_sky, "dusty": write_dusty_sky}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsides", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--kinds", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--skies", type=int, default=30)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for kind, nside in itertools.product(options.kinds, options.nsides):
        with tempfile.TemporaryDirectory() as name:
            directory, counts = Path(name), {"plain": [], "bright": []}
            model, cache = f"checkpoint={directory}/model", f"cache_dir={directory}/cache"
            for sky in range(options.skies):
                writers[kind](directory / str(sky), nside, 1000 + sky)
                maps = f"data.maps='{directory}/{sky}/band_*'"
                if not sky:
                    anomaly.train("data=healpix", maps, cache, f"output_dir={directory}/model")
                for case, rows in counts.items():
                    run = anomaly.detect(model, maps, cache, f"output_dir={directory}/{case}{sky}")
                    candidates = pd.read_csv(run / "candidates.csv")
                    if case == "bright":
                        flagged = candidates[candidates["flagged"]]
                        _, source_row = find_nearest(BRIGHT_SOURCE_POSITION, flagged)
                        candidates = candidates.drop(source_row)
                    rows.append([(candidates["false_alarms"] <= n).sum() for n in FALSE_ALARMS])
                    add_bright_source(directory / str(sky), nside)
        for case, rows in counts.items():
            means = ", ".join(f"{mean:.3g}" for mean in np.mean(rows, axis=0))
            print(f"{kind}, Nside {nside}, {case}: {means} at {FALSE_ALARMS}", flush=True)


if __name__ == "__main__":
    main()
