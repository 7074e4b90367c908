"""Healthy runs with unusual loops, optimizers or Trainer settings."""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, StackDataset

from scorecard.architectures import RecurrentLanguageModel
from scorecard.data import chain, digits, loaders, surface, time_major
from scorecard.held_out.parts import Mixer, SetNet, TabularNet, clouds, records
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, ManualTask, Task, each_step
from scorecard.networks import mlp
from scorecard.registry import case, make_run


@case()
def weights_averaged_over_the_last_epochs():
    """Stochastic weight averaging takes over the rate, and swaps in its average at the end."""
    averaging = StochasticWeightAveraging(0.02, swa_epoch_start=3, annealing_epochs=2, device=None)
    model = Classifier(SetNet(), partial(SGD, momentum=0.9, nesterov=True), lr=0.05)
    return make_run(model, loaders(*clouds()), -1, max_epochs=5, callbacks=[averaging])


@case()
def truncated_backpropagation_in_chunks():
    """Each batch is cut into three chunks, with a step after each and the state detached."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            optimizer, state = self.optimizers(), None
            for x, y in zip(*(part.chunk(3) for part in batch), strict=True):
                h, state = self.net.rnn(self.net.embed(x), state)
                loss = F.cross_entropy(self.net.head(h).flatten(0, 1), y.flatten())
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 1.0, "norm")
                optimizer.step()
                state = tuple(part.detach() for part in state)
            self.log("train_loss", loss, batch_size=1)

    data = loaders(chain(1200, 19), batch_size=16, collate=time_major)
    return make_run(Model(RecurrentLanguageModel(), classify, lr=1e-2), data, 240)


@case()
def quasi_newton_on_the_whole_set():
    """L-BFGS runs at a rate of one, with a line search over the full training set."""
    optimizer = partial(
        LBFGS, max_iter=3, max_eval=10, history_size=10, line_search_fn="strong_wolfe"
    )
    model = Task(mlp(8, 16, 1, act=nn.Softplus), regress, optimizer, lr=1.0)
    x, y = surface(1280)
    _, val = loaders(x, y)
    train = DataLoader([(x[:1024], y[:1024])], batch_size=None)
    return make_run(model, (train, val), 40, check_val_every_n_epoch=5)


@case()
def checkpointed_body_under_autocast():
    """The body is recomputed in the backward pass, with bfloat16 autocast and clipping by value."""

    class Net(Mixer):
        def forward(self, rows):
            return self.head(checkpoint(self.body, rows, use_reentrant=False).mean(1))

    decay = each_step(lr_scheduler.PolynomialLR, total_iters=120)
    return make_run(
        Task(Net(), classify, AdamW, lr=1e-2, schedule=decay),
        loaders(*digits(8, 8)),
        120,
        precision="bf16-mixed",
        gradient_clip_val=0.5,
        gradient_clip_algorithm="value",
    )


@case()
def tables_and_head_under_separate_optimizers():
    """Adagrad trains the tables at a high rate and AdamW the head, from one backward pass."""

    class Model(ManualTask):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

        def configure_optimizers(self):
            tables, head = self.net.tables.parameters(), self.net.head.parameters()
            return [Adagrad(tables, 0.1), AdamW(head, self.lr)]

    return make_run(Model(TabularNet(), regress), loaders(*records()), 400)


@case()
def pseudo_labels_from_a_second_loader():
    """Confident predictions on unlabelled images, made under no_grad, label their noisy copies."""

    def loss(net, batch):
        (x,) = batch["unlabelled"]
        with torch.no_grad():
            confidence, guess = net(x).softmax(1).max(1)
        agreement = F.cross_entropy(net(x + 0.4 * torch.randn_like(x)), guess, reduction="none")
        return classify(net, batch["labelled"]) + (agreement * (confidence > 0.9)).mean()

    x, y = digits()
    labelled, val = loaders(x, y, n_train=640, batch_size=16)
    unlabelled = DataLoader(StackDataset(x[640:1520]), 22, shuffle=True)
    model = Task(mlp(64, 48, 10), loss, val_loss=classify)
    return make_run(model, ({"labelled": labelled, "unlabelled": unlabelled}, val))
