"""Atomic writing of checkpoints, in the background where a GPU would otherwise wait."""

import copy
import io
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.serialization import get_unsafe_globals_in_checkpoint

from anomaly.io.files import write_atomically
from anomaly.io.manifest import Manifest

BEST_CHECKPOINT, LAST_CHECKPOINT = "checkpoints/best.ckpt", "checkpoints/last.ckpt"
CheckpointContent = dict[str, Any]
_MAX_PENDING_WRITES = 2  # the best and the last checkpoint of one epoch


class RecordingCheckpointIO(TorchCheckpointIO):
    """Adds `record` to each checkpoint, and writes it atomically.

    Lightning stages its files in the temporary directory, from which a move may be a slow copy.

    Args:
        manifest: Manifest of the training's output directory.
        load: Reads and migrates a checkpoint file.
        background: Write the best and last checkpoints from a snapshot, in order, on a thread.
    """

    def __init__(
        self,
        manifest: Manifest,
        load: Callable[[Path], CheckpointContent],
        *,
        background: bool = False,
    ) -> None:
        self.manifest, self.load = manifest, load
        self.record: CheckpointContent = {}
        self._executor = ThreadPoolExecutor(1) if background else None
        self._pending: deque[Future[None]] = deque()

    def save_checkpoint(
        self, checkpoint: CheckpointContent, path: str | Path, storage_options: object = None
    ) -> None:
        # The record holds the settings. Lightning's copy may hold objects that cannot be loaded.
        content = {key: value for key, value in checkpoint.items() if "hyper_param" not in key}
        name = next(
            (
                candidate
                for candidate in (BEST_CHECKPOINT, LAST_CHECKPOINT)
                if self.manifest.directory / candidate == Path(path)
            ),
            None,
        )
        if name is None or self._executor is None:
            self._write(content, Path(path), name, nullcontext())
            return
        while len(self._pending) >= _MAX_PENDING_WRITES:
            self._pending.popleft().result()
        snapshot = copy.deepcopy(content)
        self._pending.append(
            self._executor.submit(self._write, snapshot, Path(path), name, _create_copy_stream())
        )

    def load_checkpoint(self, path: str | Path, *_: object, **__: object) -> CheckpointContent:
        return self.load(Path(path))

    def poll_writes(self, *, wait: bool = False) -> bool:
        """Return whether every checkpoint is on disk, and raise the error of a failed write."""
        while self._pending and (wait or self._pending[0].done()):
            self._pending.popleft().result()
        return not self._pending

    def _write(
        self,
        content: CheckpointContent,
        path: Path,
        name: str | None,
        copy_stream: AbstractContextManager[object],
    ) -> None:
        buffer = io.BytesIO()  # torch's file writer reports a full disk as a RuntimeError
        with copy_stream:
            torch.save(content | self.record, buffer)
        if name is None:  # saved by a user's callback
            path.parent.mkdir(parents=True, exist_ok=True)
        with (
            self.manifest.write_file(name, "training")
            if name
            else write_atomically(path) as temporary_path
        ):
            temporary_path.write_bytes(buffer.getbuffer())
            if name == LAST_CHECKPOINT and (
                unsafe_classes := get_unsafe_globals_in_checkpoint(temporary_path)
            ):
                warnings.warn(
                    f"A custom callback or optimiser saves {', '.join(sorted(unsafe_classes))}, "
                    "so this training cannot be resumed. "
                    "Keep only tensors and plain values in its state.",
                    stacklevel=1,
                )


def _create_copy_stream() -> AbstractContextManager[object]:
    """Return a context whose device-to-host copies follow the queued kernels, beside later ones."""
    if not torch.cuda.is_initialized():
        return nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)
