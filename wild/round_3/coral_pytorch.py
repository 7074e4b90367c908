"""coral-pytorch's ordinal regression, on a score cut into five grades."""

from functools import partial

import torch
from coral_pytorch.dataset import corn_label_from_logits
from coral_pytorch.losses import corn_loss
from lightning import seed_everything
from torch import nn

from ._data import friedman
from ._training import Plain, accuracy, fit, loaders, split

GRADES = 5


class Grader(Plain):
    def loss(self, x, grade):
        return corn_loss(self.model(x), grade, GRADES)


def corn(raw=False):
    seed_everything(0)
    x, score = friedman(3000)
    if raw:
        x = (x + 3) * torch.tensor([1, 0.1, 10, 1, 5, 2000, 300, 10_000])
    training, (x, y) = split(x, torch.bucketize(score, torch.tensor([-1.2, -0.4, 0.4, 1.2])))
    hidden = [nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 20), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(20, GRADES - 1))
    fit(Grader(model, lr=5e-3), *loaders(training, (x, y), 64), epochs=12)
    return accuracy(corn_label_from_logits(model(x)), y)


HEALTHY = {"corn": corn}
PLANTED = {"corn_raw_columns": (("input-scale",), partial(corn, raw=True))}
