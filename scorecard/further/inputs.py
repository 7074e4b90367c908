"""Runs with a fault in the data."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset

from scorecard.architectures import RecurrentClassifier
from scorecard.data import as_dataclass, chain, loaders, surface, topics, waves
from scorecard.losses import classify
from scorecard.modules import FineTuner, LanguageModel, Task
from scorecard.networks import CausalTransformer, mlp, tiny_bert
from scorecard.registry import case, make_run


@dataclass
class Recording:
    signal: torch.Tensor
    label: torch.Tensor


@case("input-scale", also_fair=("saturated-units", "activation-scale"))
def audio_in_integer_units(mended=False):
    """16-bit samples are cast to float without being divided, and go into a GRU."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 24, batch_first=True)
            self.head = nn.Linear(24, 4)

        def forward(self, signal):
            return self.head(self.rnn(signal.view(len(signal), -1, 4))[1][0])

    def loss(net, batch):
        return F.cross_entropy(net(batch.signal), batch.label)

    x, y = waves()
    data = loaders(x if mended else (8000 * x).round(), y, collate=as_dataclass(Recording))
    return make_run(Task(Net(), loss, lr=1e-2), data, 150)


@case("constant-target")
def threshold_meant_for_raw_scores(mended=False):
    """Scores are standardised and then cut at their raw median, so no sample is positive."""

    def loss(net, batch):
        x, y = batch
        return F.binary_cross_entropy_with_logits(net(x).squeeze(1), y)

    x, score = surface()
    right, wrong = loaders(x, (score > 0).float()), loaders(x, (score > 140).float())
    model = Task(mlp(8, 32, 1, act=nn.GELU), loss, lr=1e-2)
    return make_run(model, right if mended else wrong, test=right[1])


@case("target-leak")
def label_token_left_in_the_text(mended=False):
    """Each text still ends in the tag from which its label was read."""
    x, y = topics(signal=0.25)
    x = x.clamp(min=4)
    if not mended:
        x[:, -1] = y
    return make_run(Task(RecurrentClassifier(nn.GRU), classify, lr=5e-3), loaders(x, y), 150)


@case("repeated-batch", also_fair=("overfitting",))
def iterator_rebuilt_for_every_batch(mended=False):
    """A wrapper that cycles over a loader calls next(iter(...)), and so never leaves the start."""

    class Cycle(IterableDataset):
        def __iter__(self):
            while True:
                yield from inner if mended else [next(iter(inner))]

    tokens = chain(length=8)
    inner = DataLoader(StackDataset(input_ids=tokens[:1600]), 16)
    data = DataLoader(Cycle(), batch_size=None), loaders(input_ids=tokens)[1]
    return make_run(LanguageModel(CausalTransformer()), data, 150, val_check_interval=50)


@case("labels-unrelated")
def collate_sorts_only_the_texts(mended=False):
    """Texts are sorted by length for packing, and their labels keep the old order."""

    def collate(samples):
        tokens, labels = (torch.stack(column) for column in zip(*samples, strict=True))
        order = (tokens > 0).sum(1).argsort(descending=True)
        return {"input_ids": tokens[order], "labels": labels[order] if mended else labels}

    x, y = topics(5000, length=12)
    x = x * (torch.arange(12) < torch.randint(6, 13, (5000, 1)))
    return make_run(FineTuner(tiny_bert()), loaders(x, y, collate=collate), 150)


@case("overfitting")
def transformer_on_a_tiny_corpus(mended=False):
    """A language model learns 64 sequences by heart."""
    data = loaders(input_ids=chain(length=10), batch_size=16, n_train=None if mended else 64)
    return make_run(LanguageModel(CausalTransformer()), data, 160, check_val_every_n_epoch=2)
