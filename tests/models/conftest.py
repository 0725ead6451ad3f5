from tests.support.galaxy_fixtures import encoder_checkpoint, other_stamp_directory, stamp_directory

__all__ = ["encoder_checkpoint", "other_stamp_directory", "stamp_directory"]
