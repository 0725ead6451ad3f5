from tests.support.galaxy_fixtures import encoder_checkpoint, other_stamp_directory, stamp_directory
from tests.support.sky_fixtures import checkpoint, maps

__all__ = ["checkpoint", "encoder_checkpoint", "maps", "other_stamp_directory", "stamp_directory"]
