"""Typed settings, their precedence, and instantiation of the objects that they describe."""
