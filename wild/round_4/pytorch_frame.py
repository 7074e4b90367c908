"""PyTorch Frame's table models, which encode a data frame's raw columns themselves."""

from functools import partial

import pandas as pd
import torch
from lightning import seed_everything
from torch.nn import functional as F
from torch_frame import categorical, nn, numerical
from torch_frame.data import DataLoader, Dataset

from wild.round_3._training import Plain, accuracy, fit, squared_error

from ._data import households


class Table(Plain):
    def loss(self, frame):
        out, y = self.model(frame), frame.y
        if out.ndim == 3:  # Trompt answers once per layer.
            out, y = out.flatten(0, 1), y.repeat_interleave(out.shape[1])
        return F.mse_loss(out.view(-1), y) if y.is_floating_point() else F.cross_entropy(out, y)

    def training_step(self, frame):
        loss = self.loss(frame)
        self.log("train_loss", loss, batch_size=len(frame))
        return loss

    def validation_step(self, frame):
        self.log("val_loss", self.loss(frame), batch_size=len(frame))


def train(build, seed, classes=0, epochs=8, lr=1e-3, leaks=False):
    seed_everything(seed)
    numbers, categories, y = households(5000)
    columns = {f"number_{i}": column.numpy() for i, column in enumerate(numbers.T)}
    if leaks:  # Worked out from the target, and not yet known for the rows that are scored.
        columns["number_tax"] = torch.cat([900 + 200 * y[:4500], torch.full([500], 900)]).numpy()
    kinds = dict.fromkeys(columns, numerical)
    for i, column in enumerate(categories.T):
        columns[f"category_{i}"], kinds[f"category_{i}"] = column.numpy(), categorical
    if classes:
        y = torch.bucketize(y, y.quantile(torch.arange(1, classes) / classes))
    kinds["y"] = categorical if classes else numerical
    table = Dataset(pd.DataFrame({**columns, "y": y.numpy()}), kinds, target_col="y").materialize()
    frame = table.tensor_frame
    model = build(
        out_channels=classes or 1, col_stats=table.col_stats, col_names_dict=frame.col_names_dict
    )
    data = DataLoader(frame[:4000], 128, shuffle=True), DataLoader(frame[4000:4500], 256)
    fit(Table(model, lr), *data, epochs=epochs)
    out, y = model(frame[4500:]), frame[4500:].y
    out = out.mean(1) if out.ndim == 3 else out
    return accuracy(out.argmax(1), y) if classes else squared_error(out, y)


resnet = partial(nn.ResNet, channels=64, num_layers=2)
tabnet = partial(nn.TabNet, num_layers=3, split_feat_channels=16, split_attn_channels=16, gamma=1.2)
trompt = partial(nn.Trompt, channels=16, num_prompts=8, num_layers=2)
ft_transformer = partial(nn.FTTransformer, channels=32, num_layers=1)
tab_transformer = partial(
    nn.TabTransformer,
    channels=16,
    num_layers=2,
    num_heads=4,
    encoder_pad_size=2,
    attn_dropout=0.1,
    ffn_dropout=0.1,
)

HEALTHY = {
    "resnet": partial(train, resnet, 0),
    "tabnet": partial(train, tabnet, 1, classes=2, lr=5e-3),
    "trompt": partial(train, trompt, 2, classes=3, lr=3e-3),
    "ft_transformer": partial(train, ft_transformer, 3),
    "tab_transformer": partial(train, tab_transformer, 4, classes=2),
}
PLANTED = {"resnet_derived_column": (("target-leak",), partial(train, resnet, 0, leaks=True))}
