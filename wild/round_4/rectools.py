"""RecTools' sequential recommenders, on sessions in which each item leads to a few others."""

from functools import partial

import pandas as pd
import torch
from lightning import seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import BERT4RecModel, HSTUModel, SASRecModel

from wild.data import sentences

USERS, LENGTH, ITEMS = 2000, 16, 150


def train(kind, seed, epochs=12, **settings):
    seed_everything(seed)
    visits = sentences(USERS, LENGTH + 1, ITEMS)
    log = pd.DataFrame(
        {
            Columns.User: torch.arange(USERS).repeat_interleave(LENGTH).numpy(),
            Columns.Item: visits[:, :-1].flatten().numpy(),
            Columns.Weight: 1.0,
            Columns.Datetime: pd.date_range("2024-01-01", periods=USERS * LENGTH, freq="min"),
        }
    )
    dataset = Dataset.construct(log)
    sizes = {"n_factors": 32, "n_blocks": 1, "n_heads": 2, "session_max_len": LENGTH}
    model = kind(epochs=epochs, **sizes, **settings).fit(dataset)
    offers = model.recommend(range(300), dataset, k=4, filter_viewed=False)
    last = visits[:, -1].numpy()
    hits = (offers[Columns.Item] == last[offers[Columns.User]]).sum() / 300
    popular = visits.flatten().bincount().topk(4).indices
    return {"hit rate": hits, "guessing": torch.isin(visits[:, -1], popular).float().mean().item()}


HEALTHY = {
    "sasrec": partial(train, SASRecModel, 0, epochs=18),
    "sasrec_gbce": partial(train, SASRecModel, 1, loss="gBCE", n_negatives=8, lr=5e-3),
    "sasrec_sampled": partial(
        train, SASRecModel, 2, loss="sampled_softmax", n_negatives=16, lr=3e-3
    ),
    "bert4rec": partial(train, BERT4RecModel, 3, epochs=20, lr=0.01, mask_prob=0.3),
    "hstu": partial(train, HSTUModel, 4, relative_time_attention=False, epochs=18, lr=0.01),
}
