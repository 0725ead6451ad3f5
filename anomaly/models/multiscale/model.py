"""The Lightning module for `model=multiscale`, with a `LevelSearch` for each pyramid level."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn

from anomaly.errors import InputError
from anomaly.models.base import ObjectFinder
from anomaly.models.multiscale.level import LevelSearch
from anomaly.models.schedulers import DecayAndHalve
from anomaly.samples import ImageLayout, Tiles

_DESIGN_TILE_COUNT, _DESIGN_CHUNK_SIZE = 32, 4  # tiles of each level


class MultiscaleFilters(ObjectFinder):
    """Detects points, blobs, lines, edges, rings and textures of any spectrum, sign and size.

    Training fits only the background distribution of the input maps.

    Args:
        layout: The `layout` of tiled data, such as `SkyData(...).tiled()`.
        lr: The initial learning rate.

    Raises:
        InputError: If `layout` has no tile pyramid.
    """

    def __init__(self, layout: ImageLayout, lr: float = 0.2) -> None:
        super().__init__(layout, lr)
        if not layout.levels:
            raise InputError("layout has no tile levels. Use data.tiled() as the data module.")
        self.set_optimizer_factories(torch.optim.Adam, DecayAndHalve)
        finest_deg, second_deg = (level.pixel_deg for level in layout.levels[:2])
        self.levels = [LevelSearch(0, layout.levels[0], size_factor=second_deg / finest_deg / 2)]
        self.levels += [
            LevelSearch(index, level) for index, level in enumerate(layout.levels[1:], 1)
        ]
        self.parts = nn.ModuleList(self.levels)  # registers the submodules

    @property
    def has_foreground(self) -> bool:
        """Decided by the two finest levels, as the others have too few pixels."""
        return any(level.whitening.brightness.slopes.any() for level in self.levels[:2])

    def on_fit_start(self) -> None:
        if not any(level.has_filters for level in self.levels):  # a resumed run has restored them
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            rng = np.random.default_rng([data.stream.seed, 2])
            with self._force_float32():
                self.design_filters(data.draw(rng, _DESIGN_TILE_COUNT, held_out=False))

    def design_filters(self, batches: Sequence[Tiles]) -> None:
        """Solve for the linear filters on `batches`, as gradient descent converges slowly on them.

        Raises:
            InputError: If the finest level has too few contiguous valid pixels.
        """
        for tiles in batches:
            chunks = zip(
                tiles.image.split(_DESIGN_CHUNK_SIZE),
                tiles.coverage.split(_DESIGN_CHUNK_SIZE),
                strict=True,
            )
            self.levels[tiles.level].whitening.design_filters(
                [
                    tiles._replace(image=image.to(self.device), coverage=coverage.to(self.device))
                    for image, coverage in chunks
                ]
            )
        if not self.levels[0].has_filters:
            raise InputError(
                "Too few valid pixels are contiguous to estimate the background. "
                "Use a larger sky area, or a mask with fewer holes."
            )

    def losses(self, batch: Sequence[Tiles]) -> dict[str, Tensor]:
        """Average the negative log likelihood over the levels that have filters."""
        with self._force_float32():
            usable = [tiles for tiles in batch if self.levels[tiles.level].has_filters]
            losses = [self.levels[tiles.level].compute_loss(tiles) for tiles in usable]
        # DDP requires a gradient for every parameter, including those of skipped levels.
        zero = 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        return {"loss": sum(losses, zero) / max(len(losses), 1)}

    def find_peaks(self, tiles: Tiles, null_simulations: int) -> dict[str, Tensor]:
        level = self.levels[tiles.level]
        with self._force_float32():
            tables = list(level.iter_peaks(tiles, null_simulations)) if level.has_filters else []
        return {name: torch.cat([table[name] for table in tables]) for name in (tables or [{}])[0]}

    @contextmanager
    def _force_float32(self) -> Iterator[None]:
        """Disable autocast and cuDNN's TF32, which are too imprecise to cancel foregrounds."""
        with torch.autocast(self.device.type, enabled=False), cudnn.flags(enabled=False):
            yield
