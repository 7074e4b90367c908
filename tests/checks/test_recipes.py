"""Sound code from common recipes, and odd tensors, on which the readers of a step stay silent."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_nndebug as nnd
from lightning_nndebug.checks.scores import tally
from lightning_nndebug.checks.scores.pairs import Pair
from lightning_nndebug.core.layouts import Layout
from tests.checks.test_formulas import Logging, hits, validated
from tests.checks.test_steps import LABELS, Stepping, ce, logs, mse
from tests.support import Classifier, alarms, blobs, fit, loader, make_trainer, told


def running_mean(net, x, y):
    """Each step uses the last one twice, so there are 2**40 ways through."""
    mean = ce(net.a(x), y)
    for n in range(2, 42):
        mean = mean + (ce(net.a(x + n), y) - mean) / n
    return mean


def long_chain(net, x, y):
    error = net.v(x) - x[:, :1]
    for _ in range(1100):
        error = error.clone()
    return error.square().mean()


def heat_with_a_source(net, x, y):
    return mse(net.v(x)[:, 0], y.float() + 0.1 * net.v(x + 0.1)[:, 0])


def missing_depths(net, x, y):
    depth = torch.where(x > 0, x, -9)
    return ((net.wide(x).relu() - depth).abs() * (depth > 0)).mean()


def missing_labels(net, x, y):
    labels = torch.where(x > 1, -1.0, (x > 0).float())
    return F.binary_cross_entropy_with_logits(net.wide(x), labels, (labels >= 0).float())


def cluster_pooling(net, x, y):
    nodes = x[:, None] * torch.arange(5.0)[:, None]
    return ce(net.b((net.a(nodes).softmax(-1).transpose(1, 2) @ nodes)[:, 0]), y)


def heads_as_wide_as_the_batch(net, x, y):
    by_time = net.wide(x).repeat(1, 4).expand(3, 16, 32).contiguous()
    return by_time.view(3, 16 * 2, 16).square().mean()


def anchors_of_a_small_map(net, x, y):
    boxes = net.wide(x)[..., None, None].expand(16, 8, 2, 2)
    return boxes.permute(0, 2, 3, 1).reshape(16, -1, 4).square().mean()


def distilled(labels, said):
    def step(net, x, y):
        logits, soft = net.a(x), 0.1 + 0.7 * F.one_hot(said, 3)
        return ce(logits, labels) + F.kl_div(logs(logits), soft, reduction="batchmean")

    return step


STEPS = {
    "running-mean": running_mean,
    "long-chain": long_chain,
    "heat-with-a-source": heat_with_a_source,
    "missing-depths": missing_depths,
    "missing-labels": missing_labels,
    "cluster-pooling": cluster_pooling,
    "heads-as-wide-as-the-batch": heads_as_wide_as_the_batch,
    "anchors-of-a-small-map": anchors_of_a_small_map,
    "teacher-of-a-prompt": distilled(LABELS.where(torch.arange(16) > 12, -100), LABELS),
    "constant-of-the-data": lambda n, x, y: ce(n.a(x), y) + x.std().log().item(),
    "all-pairs-of-one-score": lambda n, x, y: ((s := n.v(x)) - s[:, 0]).sigmoid().mean(),
    "all-pairs-of-one-row": lambda n, x, y: (
        ce(n.a(x), y) + ((z := n.b(x[:1]))[:, None] - z[None, :]).square().mean()
    ),
    "heavy-tailed-noise": lambda n, x, y: mse(*(n.a(x + x.clone().cauchy_()) for _ in "ab")),
    "sparse-targets": lambda n, x, y: (n.wide(x).tanh() - x.tanh().to_sparse()).square().mean(),
    "no-time-steps": lambda n, x, y: ce(n.a(x), y) + y[:0].half().sin().sum(),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_sound_step(name):
    trainer = fit(Stepping(STEPS[name]), None, [nnd.LossCheck(), nnd.ModelCheck()], max_steps=1)

    assert alarms(trainer) == []


def test_a_likelihood_that_the_optimizer_maximises():
    model = Stepping(lambda n, x, y: (n.a(x).log_softmax(1) * F.one_hot(y, 3)).sum(1).mean())
    model.optimizer_class = lambda weights, lr: torch.optim.Adam(weights, lr, maximize=True)

    assert alarms(fit(model, None, [nnd.LossCheck()], max_steps=1)) == []


def test_a_text_whose_batch_of_one_is_squeezed():
    model = Stepping(lambda n, x, y: ce(n.a(n.words(x).mean(1)).squeeze(), y.squeeze()))
    model.net.words = nn.Embedding(9, 8)
    data = loader(torch.tensor([[5, 3, 8, 2, 7, 4] + [0] * 6]), torch.tensor([1]))

    assert alarms(fit(model, data, [nnd.TokenCheck()], max_steps=1)) == []


class Evaluating(Stepping):
    def validation_step(self, batch, batch_idx):
        self.log_dict(self.step(self.net, *batch))


def two_passes(net, x, y):
    one, other = (net.a(F.dropout(net.wide(x), training=net.training)) for _ in "ab")
    return {"val_loss": ce(one, y) + mse(one, other)}


def masks_of_a_graph(net, x, y):
    out, held_out = net.a(x), x[:, 0] > 0.5
    return {"val_loss": ce(out[held_out], y[held_out]), "test_acc": hits(out, y)[~held_out].mean()}


def denoising(net, x, y):
    level, noise = torch.rand(len(x), 1), torch.randn_like(x)
    said = net.wide(x + level * noise)
    return {"val_loss": mse(said, noise), "val_mae": (level * (noise - said)).abs().mean()}


def counted_in_python(net, x, y):
    return {"val_acc": (net.a(x).argmax(1) == y).sum().item() / (y >= 0).sum()}


def distilling(net, x, y):
    hard = ce(net.a(x), y)
    return {"hard": hard.item(), "val_loss": 0.3 * hard + 0.01 * net.wide(x).square().mean()}


def probabilities(net, x, y):
    sure = (net.v(x)[:, 0] + 9 * x[:, 0]).sigmoid()
    return {"val_loss": F.binary_cross_entropy(sure, (x[:, 0] > 0).float()).item()}


def adjusted_logits(net, x, y):
    out = net.a(x)
    return {"val_loss": ce(out + torch.tensor([9, 0, 0]), y), "val_acc": hits(out, y).mean()}


def one_answer(net, x, y):
    out, wanted = net.v(x[:1]).squeeze(), (y[0] > 0).float()
    loss = F.binary_cross_entropy_with_logits(out, wanted)
    return {"val_loss": loss, "val_acc": ((out > 0) == wanted).float()}


def scored(change, rows=slice(None)):
    def step(net, x, y):
        out, y = change(net.a(x)[rows], y[rows])
        return {"val_loss": ce(out, y), "val_acc": hits(out, y).mean().nan_to_num()}

    return step


EVALUATIONS = {
    "two-passes": two_passes,
    "masks-of-a-graph": masks_of_a_graph,
    "denoising": denoising,
    "counted-in-python": counted_in_python,
    "distilling": distilling,
    "probabilities": probabilities,
    "adjusted-logits": adjusted_logits,
    "one-answer": one_answer,
    "root-as-the-loss": lambda n, x, y: {"val_loss": mse(n.wide(x), x).sqrt()},
    "half-the-error": lambda n, x, y: {"val_loss": mse(n.wide(x), x) / 2},
    "two-losses-in-one": lambda n, x, y: {"val_dice_ce": 0.6 + ce(n.a(x), y)},
    "labels-in-bytes": scored(lambda out, y: (out, y.byte())),
    "cast-to-bfloat16": scored(lambda out, y: (out.bfloat16(), y)),
    "no-rows": scored(lambda *given: given, slice(0)),
}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_a_sound_evaluation(name):
    data = loader(*blobs(171, seed=1), batch_size=171)

    assert validated(Evaluating(EVALUATIONS[name]), data) == []


def test_an_evaluation_of_jagged_rows():
    class Jagged(Logging):
        def validation_step(self, batch, batch_idx):
            rows = torch.nested.nested_tensor([batch[0][:3], batch[0][3:]], layout=torch.jagged)
            self.log("val_loss", ce(self((rows * 1).values()), batch[1]))

    assert validated(Jagged()) == []


@pytest.mark.parametrize(
    ("weights", "pixels"), [((0.5, 0.1), 1), ((0.5, 0.1), 3 * 224 * 224), ((0.3,), 1)]
)
def test_a_weighted_total_of_losses_that_are_read_one_by_one(weights, pixels):
    class Weighted(Logging):
        def validation_step(self, batch, batch_idx):
            out = self(batch[0])
            parts = zip(weights, [ce(out, batch[1]), out.square().mean()], strict=False)
            self.kept.append(sum(weight * part.item() for weight, part in parts) * len(out))

        def on_validation_epoch_end(self):
            self.log("val_loss", sum(self.kept) / 200)

    x, y = blobs(200, seed=1)
    images = torch.ones(1, pixels).expand(200, -1)

    assert validated(Weighted(), loader(x, y, images, batch_size=50)) == []


def test_a_loss_of_probabilities_that_is_added_up_by_hand():
    class ByHand(Stepping):
        def validation_step(self, batch, batch_idx):
            self.total = probabilities(self.net, *batch)["val_loss"]

        def on_validation_epoch_end(self):
            self.log("val_loss", self.total)

    assert validated(ByHand(None), loader(batch_size=256)) == []


@pytest.mark.parametrize("kind", ["classes", "yes or no", "numbers"])
def test_a_large_batch_is_scored_in_pieces_as_it_is_whole(kind, monkeypatch):
    output = torch.randn(5, 3, 4, 4)
    target = torch.randint(3, (5, 4, 4)) if kind == "classes" else torch.randint(2, output.shape)
    sums = []
    for piece in (100, 1000):
        monkeypatch.setattr(tally, "PIECE", piece)
        counting = tally.Tally(Layout(kind))
        counting.add(Pair(output, target), 5)
        sums.append(counting.result().whole)

    torch.testing.assert_close(*sums, rtol=1e-4, atol=1e-4)


class Oracle(nn.Linear):
    """Knows the rule of ``blobs``."""

    def __init__(self):
        super().__init__(8, 3, bias=False)
        self.weight.data = torch.randn(8, 3, generator=torch.Generator().manual_seed(99)).T


def test_the_accuracy_of_another_head():
    model = Evaluating(
        lambda n, x, y: {"val_acc": hits(n.b(x), y).mean(), "val_loss": ce(n.a(x), y)}
    )
    model.net.a = Oracle()

    assert validated(model) == []


def test_another_accuracy_that_is_the_last_batchs_by_chance():
    def by_chance(out, y):
        return {"val_knn_acc": hits(out, y)[-16:].mean()}

    assert validated(Logging(at_end=by_chance), loader(*blobs(96, seed=1))) == []


class Normalising(nn.Linear):
    def forward(self, x):
        self.weight.data = F.normalize(self.weight.data)
        return super().forward(x)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, track_running_stats=True)],
        lambda: [Normalising(8, 64), nn.Linear(64, 8)],
    ],
    ids=["statistics-that-are-only-read", "weights-that-are-normalised-again"],
)
def test_an_evaluation_that_leaves_the_model_as_it_was(layers):
    torch.manual_seed(0)

    assert validated(Logging(net=nn.Sequential(*layers(), nn.Flatten(), nn.Linear(8, 3)))) == []


def test_sparse_weights_and_targets():
    model = Logging()
    model.edges = nn.Parameter(torch.eye(16).to_sparse())
    model.target_graphs = [torch.eye(3).to_sparse_csr()]
    checks = [nnd.EvalCheck(), nnd.CheckpointCheck()]

    assert alarms(fit(model, None, checks, loader(*blobs(48, seed=1)), max_epochs=1)) == []


def test_complex_noise():
    model = Stepping(lambda n, x, y: ce(n.a(x + torch.randn(16, 8, dtype=torch.cfloat).abs()), y))

    assert alarms(fit(model, None, [nnd.DataCheck()], max_steps=1)) == []


def test_episodes_whose_labels_are_always_the_same():
    def episode(samples):
        return torch.stack([x for x, _ in samples]), torch.arange(16) % 3

    data = loader(*blobs(64), shuffle=True, collate_fn=episode)

    assert told(fit(Classifier(), data, [nnd.DataCheck()], max_epochs=3), "fixed-randomness") == []


def test_a_replay_buffer_that_takes_new_rows():
    class Buffer(Dataset):
        x, y = None, blobs(64)[1]

        def __len__(self):
            return 64

        def __getitem__(self, index):
            if index % 8 == 0:
                self.x[index] = torch.randn(8)
            return self.x[index], self.y[index]

    buffer = Buffer()
    buffer.x = blobs(64)[0]

    trainer = fit(Classifier(), DataLoader(buffer, 16), [nnd.DataCheck()], max_epochs=3)

    assert told(trainer, "data-changes") == []


def test_a_trial_pass_does_not_make_a_layer_pretrained():
    model = Classifier(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)))
    model(torch.zeros(2, 8))
    trainer = make_trainer([nnd.DataCheck(), nnd.EvalCheck()], max_steps=1)

    trainer.fit(model, loader(50 * blobs()[0], blobs()[1]))

    assert told(trainer, "statistics-misfit") == []
