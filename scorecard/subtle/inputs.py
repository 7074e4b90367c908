"""Runs with a fault in the data."""

import torch
from torch.utils.data import DataLoader

from scorecard.data import digits, loaders, strokes, surface
from scorecard.losses import segment
from scorecard.modules import Classifier, Regressor, Task
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case("labels-unrelated")
def masks_listed_in_another_order(mended):
    """Images and masks are listed separately, so the model can only learn the average mask."""
    image, mask = strokes()
    _, test = loaders(image=image, mask=mask)
    order = torch.randperm(len(mask))
    data = loaders(image=image, mask=mask if mended else mask[order], batch_size=16)
    net = torch.nn.Sequential(
        torch.nn.Flatten(), *mlp(64, 32, 64), torch.nn.Unflatten(1, (1, 8, 8))
    )
    return make_run(Task(net, segment, lr=1e-2), data, 160, test=test)


@case("target-leak", "net.0")
def target_encoding_of_a_nearly_unique_id(mended):
    """One column is the mean target per customer, and most customers have a single row."""
    x, y = surface(noise=0.5)
    customer = torch.randint(7000, (len(y),))
    total, count = (torch.zeros(7000).index_add(0, customer, v) for v in (y, torch.ones_like(y)))
    total, count = total[customer], count[customer]
    encoded = (total - y) / (count - 1).clamp(min=1) if mended else total / count
    data = loaders(features=torch.cat([x, encoded[:, None]], 1), target=y)
    return make_run(Regressor(mlp(9, 32, 1)), data, 80)


@case("repeated-batch")
def first_rows_drawn_in_a_new_order(mended):
    """A sampler permutes range(batch_size) and not range(len(data)), so only the order changes."""

    class Batches:
        def __init__(self, rows):
            self.rows = rows
            self.generator = torch.Generator().manual_seed(torch.initial_seed())

        def __len__(self):
            return 40

        def __iter__(self):
            for _ in range(len(self)):
                yield torch.randperm(self.rows, generator=self.generator)[:32].tolist()

    train, val = loaders(*digits())
    train = DataLoader(train.dataset, batch_sampler=Batches(len(train.dataset) if mended else 32))
    return make_run(Classifier(mlp(64, 32, 10), lr=1e-2), (train, val), 80)
