"""Maximum image sizes, which are checked against the header before any pixel is read."""

from pathlib import Path
from typing import NamedTuple

from anomaly.errors import InputError


class SizeLimit(NamedTuple):
    """A limit of `side_px`² pixels, with the text for its error message."""

    side_px: int
    image_type: str
    remedy: str

    def make_error(self, path: Path) -> InputError:
        return InputError(
            f"{path} has more pixels than {self.image_type} may ({self.side_px:,}²). {self.remedy}"
        )

    def validate_shape(self, path: Path, height: int, width: int) -> None:
        if height * width > self.side_px**2:
            raise self.make_error(path)


STAMP = SizeLimit(5_000, "a stamp", "Use data=mosaic.")
# A picture is decoded in one piece, and Pillow rejects much larger ones.
PICTURE = SizeLimit(13_000, "a PNG, JPEG or TIFF mosaic", "Save it as FITS, or in tiles.")
MOSAIC = SizeLimit(300_000, "a mosaic", "Check its header, or save it in tiles.")
