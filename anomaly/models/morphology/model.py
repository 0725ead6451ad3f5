"""The Lightning module for `model=morphology`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anomaly.models.base import FeatureModel
from anomaly.models.morphology.colour import get_colour_names, measure_colours
from anomaly.models.morphology.measures import FEATURE_NAMES, STAT_NAMES, measure_galaxies
from anomaly.models.morphology.segmentation import SegmentedGalaxies, segment_galaxies
from anomaly.parallel import map_in_threads
from anomaly.samples import FWHM_PER_SIGMA, Batch, Features, to_greyscale

# Stamps are processed in chunks that fit one core's cache.
_PIXELS_PER_CHUNK = 3 * 2**17
_MIN_BLUR_PX = 0.8


class Morphology(FeatureModel):
    """Measures the shape and colour of each stamp's central source. It needs no training.

    A stamp without a source gives zeros.

    Args:
        layout: The bands, size and resolution of the stamps.
    """

    stat_names = STAT_NAMES

    @property
    def feature_names(self) -> list[str]:
        return [*FEATURE_NAMES, *get_colour_names(self.layout.bands)]

    @property
    def blur_px(self) -> float:
        """The smoothing σ: proportional to the stamp's width, and at least that of the PSF."""
        return max(self.layout.side / 75, self.layout.resolution_px / FWHM_PER_SIGMA, _MIN_BLUR_PX)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        def compute_features(galaxies: SegmentedGalaxies, images: np.ndarray) -> np.ndarray:
            measures = measure_galaxies(galaxies, self.blur_px)
            columns = [measures[name] for name in (*STAT_NAMES, *FEATURE_NAMES)]
            if images.shape[1] > 1:
                columns.append(measure_colours(images, galaxies, self.layout.bands))
            return np.column_stack(columns)

        table = self._map_galaxies(
            batch, compute_features, (len(STAT_NAMES) + len(self.feature_names),)
        )
        return Features(table[:, len(STAT_NAMES) :], dict(zip(STAT_NAMES, table.T, strict=False)))

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        def render_panels(galaxies: SegmentedGalaxies, _: np.ndarray) -> np.ndarray:
            flux = galaxies.galaxy_flux
            asymmetric = np.maximum(flux - galaxies.rotated_flux, 0)
            return np.stack([flux, asymmetric, galaxies.source_flux - flux], axis=1)

        titles = ("Isolated object", "Its asymmetric light", "Other sources and detached arcs")
        stack = self._map_galaxies(batch, render_panels, (len(titles), *batch.image.shape[2:]))
        return dict(zip(titles, stack.split(1, dim=1), strict=True))

    def _map_galaxies(
        self,
        batch: Batch,
        function: Callable[[SegmentedGalaxies, np.ndarray], np.ndarray],
        shape: tuple[int, ...],
    ) -> Tensor:
        """Apply `function` to the segmented stamps. Return (B, *shape); zeros without a galaxy."""
        images, valid = batch.image.float().cpu().numpy(), batch.valid[:, 0].cpu().numpy()
        results = np.zeros((len(images), *shape), np.float32)
        chunk_size = max(1, _PIXELS_PER_CHUNK // images.shape[-1] ** 2)

        def process_chunk(start: int) -> None:
            rows = slice(start, start + chunk_size)
            grey = np.stack([to_greyscale(image, self.layout.bands) for image in images[rows]])
            galaxies, has_galaxy = segment_galaxies(grey, valid[rows], self.blur_px)
            if has_galaxy.any():
                results[rows][has_galaxy] = function(galaxies, images[rows][has_galaxy])

        map_in_threads(process_chunk, range(0, len(images), chunk_size))
        return torch.from_numpy(results)
