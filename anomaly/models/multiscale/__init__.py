"""The default sky model: matched filters on a pyramid of tiles, which detect every object."""
