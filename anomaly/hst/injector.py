"""Injection of peculiar features into galaxies. The features are added as pixels are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from anomaly.data import Injector, SampleData
from anomaly.hst.extraction.frame_sources import FrameSources
from anomaly.hst.readers.frames import Frame
from anomaly.hst.simulator.peculiar_features import InjectedSource, choose_hosts

_FRAME_SPACING_PX = 1e6  # exceeds any distance within a mosaic


@dataclass
class MosaicInjector(Injector):
    """Adds features to mosaics, in which the sources are then detected again.

    Args:
        get_samples: Returns the sample table.
        get_frame_sources: Returns the `FrameSources` of every mosaic.
        copy_with_frames: Returns a copy of the data that reads the given frames.
    """

    get_samples: Callable[[], pd.DataFrame]
    get_frame_sources: Callable[[], list[FrameSources]]
    copy_with_frames: Callable[[list[Frame]], SampleData]

    def inject_sources(
        self, strengths: Sequence[float], seed: int
    ) -> tuple[SampleData, pd.DataFrame]:
        samples, frame_sources = self.get_samples(), self.get_frame_sources()
        frames = [sources.frame for sources in frame_sources]
        frame_names = pd.Index([frame.name for frame in frames])
        truth = choose_hosts(np.flatnonzero(samples["artefact"] == ""), strengths, seed)
        hosts = samples.iloc[truth.index]
        frame_indices = frame_names.get_indexer(hosts["image"])
        sizes_px = np.array([sources.side_px for sources in frame_sources])[frame_indices]
        radii_px = np.clip(1.5 * hosts["size_px"].fillna(0), sizes_px / 10, sizes_px / 5)
        by_frame: list[list[InjectedSource]] = [[] for _ in frames]
        for host, index, radius_px, (kind, strength, feature_seed) in zip(
            hosts.itertuples(), frame_indices, radii_px, truth.itertuples(index=False), strict=True
        ):
            detections = frame_sources[index].detections
            [(_, noise)] = detections.interpolate_background(np.array([host.x]), np.array([host.y]))
            # `strength` refers to the combined bands, whose independent noise averages down.
            factor = 1 if frames[index].has_shared_background else len(noise) ** -0.5
            x, y, peak = round(host.x), round(host.y), tuple((factor * strength * noise).tolist())
            by_frame[index].append(InjectedSource(kind, x, y, radius_px, peak, feature_seed))
        injected_data = self.copy_with_frames(list(map(Frame.with_injected, frames, by_frame)))
        locations = hosts[["ra", "dec"]]
        if locations.isna().any(axis=None):
            ids = _find_nearest_ids(injected_data.samples, hosts, frame_names)
            locations = pd.DataFrame({"id": ids}, truth.index)
        return injected_data, locations.join(truth[["kind", "strength"]]).reset_index(drop=True)


@dataclass
class CutoutInjector(Injector):
    """Adds features to the centres of stamps, which the truth table identifies by `id`.

    Args:
        get_samples: Returns the sample table.
        size_px: The stamp width.
        copy_with_injected: Returns a copy of the data with the given features, keyed by row.
    """

    get_samples: Callable[[], pd.DataFrame]
    size_px: int
    copy_with_injected: Callable[[dict[int, InjectedSource]], SampleData]

    def inject_sources(
        self, strengths: Sequence[float], seed: int
    ) -> tuple[SampleData, pd.DataFrame]:
        samples, size_px, centre = self.get_samples(), self.size_px, self.size_px // 2
        truth = choose_hosts(np.flatnonzero(samples["artefact"] == ""), strengths, seed)
        radii_px = np.random.default_rng(seed).uniform(size_px / 8, size_px / 5, len(truth))
        features = {
            row: InjectedSource(kind, centre, centre, float(radius_px), strength, feature_seed)
            for (row, kind, strength, feature_seed), radius_px in zip(
                truth.itertuples(), radii_px, strict=True
            )
        }
        truth = samples.loc[truth.index, ["id"]].join(truth[["kind", "strength"]])
        return self.copy_with_injected(features), truth.reset_index(drop=True)


def _find_nearest_ids(
    samples: pd.DataFrame, hosts: pd.DataFrame, frame_names: pd.Index
) -> np.ndarray:
    """Return the id of the sample nearest to each host in pixels, for images without a WCS."""
    sample_points, host_points = (
        np.c_[table["x"], table["y"], _FRAME_SPACING_PX * frame_names.get_indexer(table["image"])]
        for table in (samples, hosts)
    )
    return samples["id"].to_numpy()[KDTree(sample_points).query(host_points)[1]]
