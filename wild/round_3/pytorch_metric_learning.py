"""PyTorch Metric Learning's losses, miners and samplers, around a small embedder of digits."""

from functools import partial

import torch
from lightning import seed_everything
from pytorch_metric_learning import distances, losses, miners, reducers, samplers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ._data import digits
from ._training import Plain, accuracy, fit, loaders, split


class Embedder(Plain):
    def __init__(self, criterion, miner=None):
        trunk = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        super().__init__(nn.Sequential(trunk, nn.Linear(144, 16)))
        self.criterion, self.miner = criterion, miner

    def loss(self, images, labels):
        embeddings = self.model(images)
        mined = self.miner(embeddings, labels) if self.miner else None
        return self.criterion(embeddings, labels, mined)


class TrunkOnly(Embedder):
    def configure_optimizers(self):
        return torch.optim.Adam(self.model[0].parameters(), lr=self.lr)


def retrieval(module, training, held_out):
    known, asked = (nn.functional.normalize(module.model(x)) for x, _ in (training, held_out))
    return accuracy(training[1][(asked @ known.T).argmax(1)], held_out[1])


def mined_triplets():
    seed_everything(0)
    training, held_out = split(*digits(side=8))
    cosine = distances.CosineSimilarity()
    module = Embedder(
        losses.TripletMarginLoss(0.2, distance=cosine, reducer=reducers.ThresholdReducer(low=0)),
        miners.TripletMarginMiner(0.2, distance=cosine, type_of_triplets="semihard"),
    )
    fit(module, *loaders(training, held_out, 64), epochs=15)
    return retrieval(module, training, held_out)


def arcface(kind=Embedder):
    seed_everything(1)
    training, held_out = split(*digits(side=8))
    module = kind(losses.ArcFaceLoss(num_classes=10, embedding_size=16))
    fit(module, *loaders(training, held_out, 32), epochs=10)
    return retrieval(module, training, held_out)


def memory_bank():
    seed_everything(2)
    training, held_out = split(*digits(side=8))
    sampler = samplers.MPerClassSampler(
        training[1], m=4, batch_size=32, length_before_new_iter=1408
    )
    module = Embedder(losses.CrossBatchMemory(losses.ContrastiveLoss(), 16, memory_size=256))
    fit(module, DataLoader(TensorDataset(*training), 32, sampler=sampler), epochs=10)
    return retrieval(module, training, held_out)


HEALTHY = {"mined_triplets": mined_triplets, "arcface": arcface, "memory_bank": memory_bank}
PLANTED = {"arcface_trunk_only": (("not-in-optimizer",), partial(arcface, TrunkOnly))}
