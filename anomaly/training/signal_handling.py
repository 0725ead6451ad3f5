"""The callback that restores the process's SIGTERM handler."""

import signal
import threading

from lightning import Callback, LightningModule, Trainer


class KeepSigterm(Callback):
    """Restores the SIGTERM handler that Lightning replaces.

    Lightning's handler exits with status 0, and can start a collective operation while another is
    in progress. All files are written atomically, so no graceful shutdown is needed.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)
