"""The gallery's filter menus."""

from collections.abc import Sequence

from anomaly.report.gallery import GalleryCard
from anomaly.samples import KINDS, SHAPES

# By menu title, the option labels keyed by `GalleryCard.tags`. The first option selects all.
_MENUS = {
    "Flag": {"": "Flagged or not", "flagged": "Flagged", "unflagged": "Not flagged"},
    "Catalogue": {"": "Known or new", "new": "New", "known": "Known"},
    "Label": {"": "Any label", "outlier": "Labelled outlier", "ordinary": "Labelled ordinary"},
    "Kind": {"": "All kinds", "extended": "All but points"}
    | {name: name.capitalize() for name in (*KINDS[:-1], *SHAPES, KINDS[-1], "artefact")},
}


def build_filter_menus(cards: Sequence[GalleryCard]) -> dict[str, dict[str, str]]:
    """Return the menus, with only the options that match at least one of `cards`."""
    tags = {""}.union(*(card.tags for card in cards))
    if "point" not in tags:
        tags.discard("extended")
    menus = {
        title: {tag: text for tag, text in choices.items() if tag in tags}
        for title, choices in _MENUS.items()
    }
    return {title: choices for title, choices in menus.items() if len(choices) > 1}
