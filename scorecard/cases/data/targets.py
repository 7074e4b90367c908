"""Targets that are constant or unrelated to the inputs, and sound ones that seem so."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.architectures import RecurrentClassifier, UNet, wave_convnet
from scorecard.data import digits, loaders, strokes, surface, topics, waves
from scorecard.losses import classify, segment
from scorecard.modules import Classifier, FineTuner, Regressor, Task
from scorecard.networks import convnet, mlp, tiny_bert
from scorecard.registry import case, make_run


@case("constant-target")
def mask_truncated_to_zero(mended=False):
    """Masks stored as 0 and 1 are divided by 255 and cast to integers: all is background."""

    def loss(net, batch):
        return F.cross_entropy(net(batch["image"]), batch["mask"])

    image, mask = strokes()
    right = loaders(image=image, mask=mask[:, 0].long(), batch_size=16)
    wrong = loaders(image=image, mask=(mask[:, 0] / 255).long(), batch_size=16)
    model = Task(UNet(outputs=2), loss, lr=1e-2)
    return make_run(model, right if mended else wrong, 120, test=right[1])


@case("constant-target")
def label_lookup_falls_to_default(mended=False):
    """The label table's keys are lower case and the file's are not; every lookup gives class 0."""
    x, y = topics()
    names = ["World", "Sport", "Business", "Science"]
    table = {name if mended else name.lower(): i for i, name in enumerate(names)}
    labels = torch.tensor([table.get(names[i], 0) for i in y.tolist()])
    data = loaders(input_ids=x, labels=labels, batch_size=16)
    return make_run(FineTuner(tiny_bert()), data, 100, test=loaders(input_ids=x, labels=y)[1])


@case("constant-target")
def argmax_of_a_label_column(mended):
    """Labels are taken for one-hot rows, and the argmax of a single column is always zero."""
    x, y = waves()
    labels = y if mended else y[:, None].argmax(1)
    return make_run(Classifier(wave_convnet()), loaders(x, labels), 120, test=loaders(x, y)[1])


@case()
def positive_always_at_index_zero():
    """Each row of logits has its positive first, so the target is zero for every sample."""

    def loss(net, batch):
        query, keys = F.normalize(net(batch["query"])), F.normalize(net(batch["keys"]), dim=2)
        return F.cross_entropy(10 * torch.einsum("nd,nkd->nk", query, keys), batch["label"])

    x, _ = digits()
    others = x[torch.randint(len(x), (len(x), 5))]
    keys = torch.cat([(x + 0.9 * torch.randn_like(x))[:, None], others], 1)
    data = loaders(query=x, keys=keys, label=torch.zeros(len(x), dtype=torch.long))
    return make_run(Task(mlp(64, 48, 16), loss), data, 150)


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


@case()
def rare_positives():
    """Three samples in a hundred are positive: many batches have one label, and others jolt."""

    def loss(net, batch):
        x, y = batch
        return F.binary_cross_entropy_with_logits(net(x).squeeze(1), y)

    x = torch.randn(6000, 8)
    y = (x[:, 0] + x[:, 1] + 0.3 * torch.randn(6000) > 2.7).float()
    return make_run(Task(mlp(8, 24, 1), loss, lr=1e-2), loaders(x, y, batch_size=16), 300)


@case(
    "labels-unrelated",
    None,
    "https://github.com/NoahVl/Explaining-In-Style-Reproducibility-Study/issues/9",
    essential=True,
)
def images_listed_in_another_order(mended=False):
    """Images come in file-name order (1, 10, 100, ...) and labels in numeric order."""
    x, y = digits(1, 8, 8)
    listing = sorted(range(len(x)), key=int if mended else str)
    return make_run(Classifier(convnet()), loaders(x[listing], y))


@case("labels-unrelated")
def features_and_targets_shuffled_apart(mended=False):
    """Features and targets are each shuffled by a call of their own."""
    x, y = surface(4000)
    first, second = torch.randperm(4000), torch.randperm(4000)
    data = loaders(features=x[first], target=y[first if mended else second])
    return make_run(Regressor(mlp(8, 32, 32, 1)), data, 250)


@case("labels-unrelated")
def header_row_shifts_the_labels(mended=False):
    """The label file's first row is skipped as a header, so each text has the next one's label."""
    x, y = topics(4000)
    data = loaders(x[:-1], y[:-1] if mended else y[1:])
    return make_run(Task(RecurrentClassifier(), classify), data)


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


@case("labels-unrelated")
def class_ids_assigned_per_shard(mended):
    """Each small shard numbers the classes in an order of its own."""
    x, y = waves(3200)
    per_shard = torch.cat([torch.randperm(4)[shard] for shard in y.split(8)])
    data = loaders(x, y if mended else per_shard)
    return make_run(Classifier(wave_convnet()), data, 250, test=loaders(x, y)[1])


@case()
def weak_signal_in_noisy_labels():
    """Half of the labels are random, so the loss ends not far below chance."""
    x, y = digits()
    y = torch.where(torch.rand(len(y)) < 0.45, torch.randint_like(y, 10), y)
    return make_run(Classifier(nn.Linear(64, 10), lr=5e-3), loaders(x, y, batch_size=64))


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


@case()
def one_mask_per_batch():
    """With a batch of one, there is no other sample whose targets could fit as well."""
    x = torch.randn(1500, 1, 8, 8)
    mask = (x + 0.7 * torch.randn_like(x) > 0).float()
    data = loaders(image=x, mask=mask, batch_size=1)
    return make_run(Task(nn.Conv2d(1, 1, 3, padding=1), segment, lr=1e-2), data, 1050)
