"""User-defined models and networks for the plugin tests."""

import torch
from torch import nn

from anomaly.models.autoencoder import Autoencoder
from anomaly.models.base import TrainableModel
from anomaly.samples import Features


class Negated(Autoencoder):
    def predict_step(self, batch, batch_idx=0):
        values, stats = super().predict_step(batch)
        return Features(-values, stats)


class Linear(nn.Module):
    def __init__(self, bands, side, activation, rank=3):
        super().__init__()
        self.shape, self.activation = (bands, side, side), activation
        self.down, self.up = nn.Linear(bands * side**2, rank), nn.Linear(rank, bands * side**2)

    def encode(self, images):
        return self.activation(self.down(images.flatten(1)))

    def decode(self, latent):
        return self.up(latent).unflatten(1, self.shape)


class OwnSchedule(TrainableModel):
    """A model written against the first release, which overrides `configure_optimizers`."""

    def __init__(self, layout, lr):
        super().__init__(layout, lr)
        self.save_hyperparameters()
        self.level = nn.Parameter(torch.ones(len(layout.bands)))

    @property
    def feature_names(self):
        return list(self.layout.bands)

    def predict_step(self, batch, batch_idx=0):
        return Features(batch.image.mean((2, 3)) - self.level, {})

    def losses(self, batch):
        return {"loss": self.predict_step(batch).values.square().mean()}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]
