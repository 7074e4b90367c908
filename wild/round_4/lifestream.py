"""pytorch-lifestream's modules, on the card payments of four kinds of customer."""

from functools import partial

import torch
from lightning import seed_everything
from ptls.data_load.datasets import MemoryMapDataset
from ptls.data_load.utils import collate_feature_dict
from ptls.frames import PtlsDataModule
from ptls.frames.coles import ColesDataset, CoLESModule
from ptls.frames.coles.losses import BarlowTwinsLoss
from ptls.frames.coles.split_strategy import SampleSlices
from ptls.frames.cpc import CpcDataset, CpcModule
from ptls.frames.supervised import SeqToTargetDataset, SequenceToTarget
from ptls.nn import Head, RnnSeqEncoder, TrxEncoder
from pytorch_lightning import Trainer
from sklearn.neighbors import KNeighborsClassifier
from torchmetrics.classification import MulticlassAccuracy

from wild.round_3._training import QUIET, accuracy

SHOPS, TRAINING = 30, 1600
OPTIMISATION = {
    "optimizer_partial": partial(torch.optim.Adam, lr=1e-3),
    "lr_scheduler_partial": partial(torch.optim.lr_scheduler.StepLR, step_size=30, gamma=0.9),
}


def customers():
    habits, people = torch.randn(4, SHOPS), []
    for kind in torch.randint(4, (2000,)).tolist():
        length = int(torch.randint(25, 45, ()))
        taste = (0.8 * habits[kind] + 0.8 * torch.randn(SHOPS)).softmax(0)
        people.append(
            {
                "event_time": torch.rand(length).cumsum(0),
                "shop": 1 + torch.multinomial(taste, length, replacement=True),
                "amount": (3 + 0.2 * kind + 0.3 * torch.randn(()) + torch.randn(length)).exp(),
                "kind": kind,
            }
        )
    return people


def encoder(cell="gru"):
    payments = TrxEncoder({"shop": {"in": SHOPS + 1, "out": 16}}, {"amount": "log"})
    return RnnSeqEncoder(payments, hidden_size=48, type=cell)


def train(module, people, dataset, epochs):
    training, held_out = (
        dataset(MemoryMapDataset(part)) for part in (people[:TRAINING], people[TRAINING:])
    )
    data = PtlsDataModule(train_data=training, valid_data=held_out)
    Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET).fit(module, data)
    module.eval()


def neighbours(sequence_encoder, people):
    sequence_encoder.is_reduce_sequence = True
    codes = sequence_encoder(collate_feature_dict(people)).detach()
    kinds = torch.tensor([person["kind"] for person in people])
    vote = KNeighborsClassifier().fit(codes[:TRAINING], kinds[:TRAINING])
    return accuracy(torch.tensor(vote.predict(codes[TRAINING:])), kinds[TRAINING:])


def coles():
    seed_everything(0)
    people, module = customers(), CoLESModule(encoder(), **OPTIMISATION)
    train(module, people, partial(ColesDataset, splitter=SampleSlices(3, 10, 25)), epochs=5)
    return neighbours(module.seq_encoder, people)


def barlow_twins():
    seed_everything(1)
    head = Head(input_size=48, use_batch_norm=True)
    module = CoLESModule(encoder(), head, BarlowTwinsLoss(lambd=0.04), **OPTIMISATION)
    people = customers()
    train(module, people, partial(ColesDataset, splitter=SampleSlices(2, 10, 25)), epochs=7)
    return neighbours(module.seq_encoder, people)


def cpc():
    seed_everything(2)
    module = CpcModule(seq_encoder=encoder(), n_negatives=10, n_forward_steps=2, **OPTIMISATION)
    people = customers()
    train(module, people, partial(CpcDataset, min_len=20, max_len=30), epochs=6)
    return neighbours(module.seq_encoder, people)


def supervised(joined_by_position=False):
    seed_everything(3)
    people = customers()
    if joined_by_position:
        kinds = sorted(person["kind"] for person in people[:TRAINING])
        for person, kind in zip(people, kinds, strict=False):
            person["kind"] = kind
    head = Head(input_size=48, use_batch_norm=True, objective="classification", num_classes=4)
    module = SequenceToTarget(
        encoder("lstm"), head, torch.nn.NLLLoss(), MulticlassAccuracy(4), **OPTIMISATION
    )
    dataset = partial(SeqToTargetDataset, target_col_name="kind", target_dtype=torch.long)
    train(module, people, dataset, epochs=8)
    held_out = collate_feature_dict(people[TRAINING:])
    return accuracy(module(held_out).argmax(1), held_out.payload["kind"])


HEALTHY = {"coles": coles, "barlow_twins": barlow_twins, "cpc": cpc, "supervised": supervised}
PLANTED = {
    "supervised_misjoined": (("labels-unrelated",), partial(supervised, joined_by_position=True)),
}
