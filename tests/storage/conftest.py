from tests.support.sky_fixtures import checkpoint, maps

__all__ = ["checkpoint", "maps"]
