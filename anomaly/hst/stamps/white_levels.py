"""Classification of stamp files and array stores as pictures or counts."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from anomaly.hst.readers.discovery.multiband import MultibandImage
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.pixels.pixel_types import (
    COUNTS,
    PICTURES,
    choose_white_levels,
    load_summary,
    make_summary_entry,
    summarise_values,
)
from anomaly.hst.readers.stores.array_stores import ArrayStore
from anomaly.hst.readers.stores.containers import FitsStackContainer
from anomaly.hst.stamps.files import iterate_raw_images
from anomaly.io.cache import Cache, compute_digest
from anomaly.io.parallel_cache import CacheEntry, build_all_entries


def assign_white_levels(
    multiband_images: Sequence[MultibandImage],
    stores: Sequence[ArrayStore],
    reader_options: ReaderOptions,
    cache: Cache,
) -> tuple[float | None, list[ArrayStore]]:
    """Decide which numeric arrays are pictures.

    Returns:
        The white level of the FITS and TIFF stamps, or None for counts; and `stores`, each with
        its `white_level`.

    Raises:
        InputError: If the values fit both types, and `reader_options.pixel_type` is None.
    """
    if reader_options.pixel_type == COUNTS:
        return None, list(stores)
    is_forced = reader_options.pixel_type == PICTURES
    multiband_images = [
        multiband_image
        for multiband_image in multiband_images
        if multiband_image.may_be_cast_picture
    ]
    numeric = [store for store in stores if not store.is_encoded and (is_forced or not store.noise)]
    # Files of one stamp each form one group, since a single stamp need not reach white.
    groups = [[store] for store in numeric if not store.is_single] + [
        [store for store in numeric if store.is_single]
    ]
    groups = [group for group in groups if group]
    entries = [_make_store_entry(group, is_forced) for group in groups]
    if multiband_images:
        key = compute_digest(
            [multiband_image.identity for multiband_image in multiband_images], reader_options
        )
        images = iterate_raw_images(multiband_images, reader_options)
        entries.append(
            make_summary_entry(key, lambda: summarise_values(images, allow_resampled=is_forced))
        )
    summaries = [load_summary(path) for path in build_all_entries(cache, entries, "Pixel values")]
    levels = choose_white_levels(
        summaries, reader_options.pixel_type, reader_options.ambiguous_pixel_type
    )
    white_levels = {
        store.name: white_level
        for group, white_level in zip(groups, levels, strict=False)
        for store in group
    }
    stores = [replace(store, white_level=white_levels.get(store.name)) for store in stores]
    return levels[-1] if multiband_images and summaries[-1].image_count else None, stores


def _make_store_entry(stores: list[ArrayStore], is_forced: bool) -> CacheEntry:
    allow_resampled = is_forced or not isinstance(stores[0].container, FitsStackContainer)
    images = itertools.chain.from_iterable(map(ArrayStore.iterate_raw_images, stores))
    return make_summary_entry(
        compute_digest([store.key for store in stores], allow_resampled),
        lambda: summarise_values(images, allow_resampled=allow_resampled),
    )
