"""The three models of rtdl_revisiting_models, with the optimizers that it suggests."""

from functools import partial

import torch
from lightning import seed_everything
from rtdl_revisiting_models import MLP, FTTransformer, ResNet
from torch.nn import functional as F

from wild.round_3._data import digits, friedman, standardised
from wild.round_3._training import Plain, accuracy, fit, loaders, split, squared_error

from ._data import households


class Supervised(Plain):
    def __init__(self, model, criterion):
        super().__init__(model)
        self.criterion = criterion

    def loss(self, *batch):
        return self.criterion(self.model(*batch[:-1]).squeeze(-1), batch[-1])

    def configure_optimizers(self):
        if isinstance(self.model, FTTransformer):
            return self.model.make_default_optimizer()
        return torch.optim.AdamW(self.parameters(), lr=3e-4, weight_decay=1e-5)


def train(model, criterion, *tensors, epochs):
    training, held_out = split(*tensors)
    fit(Supervised(model, criterion), *loaders(training, held_out, 128), epochs=epochs)
    return model(*held_out[:-1]), held_out[-1]


def mlp(scale=standardised):
    seed_everything(0)
    numbers, categories, y = households(6000)
    x = torch.cat([scale(numbers), *map(F.one_hot, categories.T)], 1)
    model = MLP(d_in=x.shape[1], d_out=1, n_blocks=2, d_block=384, dropout=0.1)
    return squared_error(*train(model, F.mse_loss, x, y, epochs=12))


def residual(inputs, outputs):
    sizes = {"n_blocks": 2, "d_block": 192, "d_hidden_multiplier": 2.0}
    return ResNet(d_in=inputs, d_out=outputs, dropout1=0.15, dropout2=0.0, **sizes)


def resnet_digits():
    seed_everything(1)
    logits, y = train(residual(64, 10), F.cross_entropy, *digits(), epochs=12)
    return accuracy(logits.argmax(1), y)


def resnet_regression(in_dollars=False):
    seed_everything(2)
    x, y = friedman(6000)
    y = 200_000 + 60_000 * y if in_dollars else y
    return squared_error(*train(residual(8, 1), F.mse_loss, x, y, epochs=8))


def ft_transformer():
    seed_everything(3)
    numbers, categories, y = households(5000)
    sizes = FTTransformer.get_default_kwargs(n_blocks=1)
    model = FTTransformer(n_cont_features=6, cat_cardinalities=[3, 5, 12], d_out=1, **sizes)
    tensors = standardised(numbers), categories, (y > 0).float()
    logits, y = train(model, F.binary_cross_entropy_with_logits, *tensors, epochs=10)
    return accuracy(logits[:, 0] > 0, y)


HEALTHY = {
    "mlp": mlp,
    "resnet_digits": resnet_digits,
    "resnet_regression": resnet_regression,
    "ft_transformer": ft_transformer,
}
PLANTED = {
    "mlp_raw_columns": (("input-scale",), partial(mlp, scale=torch.clone)),
    "resnet_in_dollars": (("target-scale",), partial(resnet_regression, in_dollars=True)),
}
