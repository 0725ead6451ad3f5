"""Identification of samples by their stored pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path


class PixelChecksums(ABC):
    """Checksums of samples whose ids, such as row indices or file names, can be reassigned.

    A checksum holds one digest for each separately stored band, joined by spaces. Two checksums
    identify the same sample if they share a digest. Labels files store them, so they must not
    depend on any setting, machine or release.
    """

    @abstractmethod
    def compute(self, rows: Sequence[int]) -> list[str]:
        """Return the checksums of these `rows` of `samples`, reading only their pixels."""

    @abstractmethod
    def compute_all(self) -> list[str]:
        """Return the checksum of every sample, through the disk cache."""

    @abstractmethod
    def get_source_path(self, row: int) -> Path:
        """Return the file or store after which the sample in `row` is named."""
