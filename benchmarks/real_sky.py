"""The default on real Planck maps, beside a Mexican hat: python -m benchmarks.real_sky

A source is catalogued if it is among the 4,000 brightest of Cosmoglobe's radio catalogue, which are
those above 0.38 Jy. The fainter ones would match many peaks by chance.
"""

import logging
import tempfile

import healpy as hp
import numpy as np
import pandas as pd

import anomaly
from benchmarks.quality_sky import find_nearest
from benchmarks.timing import REAL_DATA_DIRECTORY

PLANCK = REAL_DATA_DIRECTORY / "sky" / "planck"
CUT_DEG, TOP_COUNT = 10, 400


def load_radio_catalogue():
    path = REAL_DATA_DIRECTORY / "sky" / "reference" / "radio_catalog.dat"
    names = ["glon", "glat", "mjy", "error", "index"]
    table = pd.read_csv(path, sep=r"\s+", header=None, usecols=range(5), names=names)
    return table.nlargest(4000, "mjy")


def detect_with_mexican_hat(path):
    """Return the highest peaks of the Mexican hat wavelet divided by its local mean amplitude."""
    sky = hp.read_map(path, dtype=float)
    nside, sky = hp.get_nside(sky), sky - np.median(sky)
    sky, pixel = np.arcsinh(sky / (20 * np.median(np.abs(sky)))), hp.nside2resol(nside)
    ell = np.arange(3 * nside)
    x = ell * (ell + 1) * (1.3 * pixel / 2.355) ** 2
    filtered = hp.alm2map(hp.almxfl(hp.map2alm(sky, iter=0), x * np.exp(-x / 2)), nside)
    amplitude = np.abs(filtered).clip(max=np.quantile(np.abs(filtered), 0.995))
    ratio = filtered / hp.smoothing(amplitude, 14 * pixel, iter=0)
    lon, lat = hp.pix2ang(nside, np.arange(len(sky)), lonlat=True)
    high = np.flatnonzero((ratio > 3) & (np.abs(lat) > CUT_DEG))
    peaks = high[ratio[high] >= ratio[hp.get_all_neighbours(nside, high)].max(0)]
    peaks = peaks[np.argsort(-ratio[peaks])][:TOP_COUNT]
    return pd.DataFrame({"glon": lon[peaks], "glat": lat[peaks]})


def run_search(maps, *settings):
    with tempfile.TemporaryDirectory() as runs:
        data = "data=healpix", f"data.maps='{PLANCK / maps}'"
        model = anomaly.train(*data, *settings, f"output_dir={runs}/model")
        run = anomaly.detect(f"checkpoint={model}", "top=100000", f"output_dir={runs}/run")
        return pd.read_csv(run / "candidates.csv")


def compare_with_peer(title, maps, peer_map, radius_deg, ghz, *settings):
    catalogue, peer = load_radio_catalogue(), detect_with_mexican_hat(PLANCK / peer_map)
    candidates = run_search(maps, f"data.galactic_cut_deg={CUT_DEG}", *settings)
    points = candidates[candidates["shape"] == "point"].head(TOP_COUNT)
    rotated = peer.assign(glon=peer["glon"] + 30)
    confirmed = peer[find_nearest(peer, catalogue)[0] < radius_deg]
    listed = find_nearest(confirmed, candidates)[0] < radius_deg
    separation_deg, rows = find_nearest(points, catalogue)
    print(
        f"{title}: of the Mexican hat's {len(confirmed)} catalogued sources "
        f"in its first {TOP_COUNT}, "
        f"{listed.sum()} are among our {len(candidates)} objects, "
        f"{candidates['flagged'].sum()} of them flagged. "
        f"Our first {len(points)} points hold {(separation_deg < radius_deg).sum()}."
    )
    chance = (find_nearest(rotated, candidates)[0] < radius_deg).mean()
    print(f"  A random position is that near one of our objects {chance:.0%} of the time.")
    catalogue_jy = catalogue["mjy"].to_numpy()[rows] / 1000
    bright = (separation_deg < radius_deg) & (catalogue_jy > 2)
    low, median, high = np.quantile(
        (points[f"flux_{ghz}"] / catalogue_jy)[bright], [0.16, 0.5, 0.84]
    )
    print(
        f"  Our flux over the catalogue's, for {bright.sum()} sources above 2 Jy: "
        f"{median:.2f} (68% between {low:.2f} and {high:.2f})"
    )


def main():
    logging.disable(logging.INFO)
    name = "BP7_70GHz_nocmb_n0256.fits"
    compare_with_peer("70 GHz", name, name, 0.3, 70, "data.units=uK_CMB")
    compare_with_peer("100 and 857 GHz", "HFI_*", "HFI_SkyMap_100_128_R2.00_RING.fits", 0.5, 100)
    cmb = run_search("CMB_I_SMICA_*")
    print(f"SMICA, whose Cold Spot is at l 209°, b −57°: {cmb['flagged'].sum()} flagged")
    print(cmb.head(5)[["name", "shape", "sign", "scale_deg", "score", "false_alarms"]].to_string())


if __name__ == "__main__":
    main()
