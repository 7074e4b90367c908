"""Mistakes in the forward pass and the loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW

from scorecard.architectures import layers_of, wave_convnet
from scorecard.data import VOCAB, chain, digits, loaders, surface, topics, waves
from scorecard.losses import classify
from scorecard.modules import Classifier, Task
from scorecard.networks import CausalTransformer, mlp
from scorecard.registry import case, make_run


@case("batch-mixing", "net")
def final_states_viewed_as_rows(mended):
    """The two directions' last states, (2, N, H), are viewed as (N, 2H) with no transpose."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
            self.head = nn.Linear(32, 4)

        def forward(self, tokens):
            last = self.rnn(self.embed(tokens))[1]
            return self.head((last.transpose(0, 1) if mended else last).reshape(-1, 32))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*topics()), 100)


@case("future-leak", "net.block")
def causal_mask_of_ones_and_zeros(mended):
    """A float mask of ones and zeros is added to the scores, and so hides nothing."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            allowed = torch.ones(length, length).tril()
            return allowed == 0 if mended else allowed

    def loss(net, batch):
        return classify(net, (batch[0][:, :-1], batch[0][:, 1:]))

    class Model(Task):
        def validation_step(self, batch, batch_idx):
            # The fused inference path would read the float mask as a boolean one.
            with torch.enable_grad():
                super().validation_step(batch, batch_idx)

    model = Model(Net(), loss, AdamW, 1e-2)
    return make_run(model, loaders(chain(length=7)), 220, inference_mode=False)


@case("eval-mode")
def dropout_built_inside_forward(mended):
    """A Dropout made anew in each forward never hears of eval(), and acts in validation."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(64, 48, 32), nn.Linear(32, 10)
            self.dropout = nn.Dropout(0.5) if mended else None

        def forward(self, x):
            return self.head((self.dropout or nn.Dropout(0.5))(self.body(x).relu()))

    return make_run(Classifier(Net()), loaders(*digits()))


@case("symmetric-init", "net")
def zeros_carried_over_from_logistic_regression(mended):
    """A sigmoid network starts with all weights at zero, so its hidden units stay alike."""
    net = mlp(64, 32, 10, act=nn.Sigmoid)
    if not mended:
        for parameter in net.parameters():
            nn.init.zeros_(parameter)
    return make_run(Classifier(net, lr=1e-2), loaders(*digits()), 150)


@case("double-softmax")
def focal_loss_given_probabilities(mended):
    """A multi-label model applies a sigmoid, and its focal loss expects logits."""

    def focal(net, batch):
        scores = net(batch[0]) if mended else torch.sigmoid(net(batch[0]))
        bce = F.binary_cross_entropy_with_logits(scores, batch[1], reduction="none")
        return ((1 - torch.exp(-bce)) ** 2 * bce).mean()

    x = torch.randn(2000, 12)
    tags = (x @ torch.randn(12, 6) > 1).float()
    return make_run(Task(mlp(12, 32, 6), focal), loaders(x, tags), 150)


@case("loss-broadcast")
def td_target_built_from_a_flat_reward(mended):
    """Rewards (N,) plus next values (N, 1) make an N x N target for a Huber loss."""

    def td_loss(net, batch, flat):
        state, reward, following = batch
        target = (reward if flat else reward[:, None]) + 0.5 * net(following).detach()
        return F.smooth_l1_loss(net(state), target)

    state, reward = surface()
    loss, val_loss = partial(td_loss, flat=not mended), partial(td_loss, flat=False)
    task = Task(mlp(8, 48, 1), loss, lr=1e-2, val_loss=val_loss)
    return make_run(task, loaders(state, reward, 0.5 * state.roll(1, 1)))


@case("activation-scale", "net", also_fair=("exploding-gradient",))
def fan_in_forgets_the_kernel(mended):
    """A hand-written He initialisation divides by the channels and not by the kernel width."""
    net = wave_convnet(depth=7, width=8)
    for conv in layers_of(net, nn.Conv1d):
        nn.init.normal_(conv.weight, std=(2 / conv.in_channels / (5 if mended else 1)) ** 0.5)
    return make_run(Classifier(net), loaders(*waves()), 100)


@case("saturated-units", "net", also_fair=("activation-scale",))
def positive_weights_from_rand(mended):
    """Weights come from rand, not randn, so every sum is large and the sigmoids sit at one."""
    net = mlp(64, 64, 64, 10, act=nn.Sigmoid)
    if not mended:
        for layer in layers_of(net):
            layer.weight.data = torch.rand_like(layer.weight)
    x, y = digits()
    return make_run(Classifier(net, lr=5e-3), loaders((x + 0.6) / 2, y))


@case("dead-units", "net", also_fair=("no-gradient",))
def mean_subtracted_again_in_the_bias(mended):
    """An input mean is folded into the first bias of a network whose inputs are centred."""
    net = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU6(inplace=True), nn.MaxPool2d(2), nn.Flatten(), mlp(72, 10)
    )
    if not mended:
        net[0].bias.data -= 4.9 * net[0].weight.data.abs().sum((1, 2, 3))
    return make_run(Classifier(net), loaders(*digits(1, 8, 8)), 120)
