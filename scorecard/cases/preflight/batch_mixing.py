"""Samples that affect one another by mistake, and models and losses that mix them on purpose."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from scorecard.architectures import RecurrentClassifier, RecurrentLanguageModel
from scorecard.data import VOCAB, chain, digits, loaders, standardise, time_major, topics
from scorecard.losses import classify, regress
from scorecard.modules import Classifier, Task
from scorecard.networks import convnet, encoder_layer, mlp
from scorecard.registry import case, make_run


@case("batch-mixing", "net.encoder", "https://github.com/IBM/TabFormer/pull/14", essential=True)
def encoder_without_batch_first(mended=False):
    """Batch-first input goes to a sequence-first encoder, which attends across samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 32)
            self.encoder = encoder_layer(batch_first=mended)
            self.head = nn.Linear(32, 4)

        def forward(self, tokens):
            return self.head(self.encoder(self.embed(tokens))[:, 0])

    return make_run(Classifier(Net()), loaders(*topics(), batch_size=24))


@case()
def graphs_packed_into_one_node_list():
    """The first axis holds the nodes of many graphs, which rightly exchange messages."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.message, self.readout = mlp(8, 24, 24), mlp(24, 24, 1)

        def forward(self, nodes, edges, graph):
            source, sink = edges
            sent = F.relu(self.message(torch.cat([nodes[source], nodes[sink]], 1)))
            pooled = sent.new_zeros(int(graph.max()) + 1, 24).index_add(0, graph[sink], sent)
            return self.readout(pooled / 5)

    def collate(samples):
        nodes, y = (torch.stack(column) for column in zip(*samples, strict=True))
        index = torch.arange(5 * len(y)).view(-1, 5)
        edges = torch.stack([index.flatten(), index.roll(1, 1).flatten()])
        return nodes.flatten(0, 1), edges, index.flatten() // 5, y

    nodes = torch.randn(1800, 5, 4)
    y = standardise((nodes - nodes.roll(1, 1))[..., 0].abs().mean(1))
    return make_run(Task(Net(), regress, lr=5e-3), loaders(nodes, y, collate=collate))


@case("batch-mixing", "net.rnn")
def lstm_without_batch_first(mended=False):
    """The LSTM reads the batch axis as time, and carries its state from sample to sample."""
    net = RecurrentClassifier(batch_first=mended)
    return make_run(Task(net, classify, lr=1e-2), loaders(*topics(), batch_size=16), 150)


@case()
def time_major_language_model():
    """The first axis is time, so one row does change later rows; the batch is square, too."""
    data = loaders(chain(length=17), batch_size=16, collate=time_major)
    return make_run(Task(RecurrentLanguageModel(), classify, lr=1e-2), data, 150)


@case()
def corpus_cut_into_time_major_slices():
    """The loader deals out 16 moments of a corpus at a time, and its columns are the samples."""
    corpus = chain(24, 640).T
    moments = list(pairwise(corpus))
    data = DataLoader(moments[:576], 16), DataLoader(moments[576:], 16)
    return make_run(Task(RecurrentLanguageModel(), classify, lr=2e-2), data, 60)


@case("batch-mixing")
def reshape_in_place_of_transpose(mended=False):
    """Time-major states are reshaped to one row per sample, which deals them out wrongly."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(8, 16)
            self.head = nn.Linear(8 * 16, 10)

        def forward(self, rows):
            states, _ = self.rnn(rows.transpose(0, 1))
            if mended:
                states = states.transpose(0, 1)
            return self.head(states.reshape(len(rows), -1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits(8, 8)), 150)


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


@case()
def packed_sequences_of_many_lengths():
    """Sequences are packed, and so reordered, inside the model; the padding row never learns."""

    class Net(RecurrentClassifier):
        def forward(self, tokens):
            lengths = (tokens != 0).sum(1).cpu()
            packed = pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
            return self.head(self.rnn(packed)[1][0][-1])

    x, y = topics()
    x[torch.arange(10) >= torch.randint(4, 11, (len(x), 1))] = 0
    return make_run(Classifier(Net(), lr=5e-3), loaders(x, y), 100)


@case("batch-mixing")
def heads_split_along_the_wrong_axes(mended=False):
    """Heads are split batch-first and merged head-first, so they land in other samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 24)
            self.qkv = nn.Linear(24, 72)
            self.head = nn.Linear(24, 4)

        def forward(self, tokens):
            n, length = tokens.shape
            q, k, v = self.qkv(self.embed(tokens)).view(n, length, 3, 4, 6).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v)
            if not mended:
                mixed = mixed.reshape(4, n, length, 6).transpose(0, 1)
            return self.head(mixed.mean(2).flatten(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*topics()), 150)


@case("batch-mixing")
def votes_of_three_heads_viewed_head_first(mended):
    """The last layer's (N, 3 * 10) scores are viewed as (3, N, 10) before they are averaged."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(64, 32, 30)

        def forward(self, x):
            votes = self.body(x)
            return votes.view(-1, 3, 10).mean(1) if mended else votes.view(3, -1, 10).mean(0)

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()), 60)


@case("batch-mixing", "net.weights")
def attention_softmax_over_the_batch(mended=False):
    """Pooling weights are normalised over samples, not over positions."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.score = nn.Linear(16, 1, bias=False)
            self.weights = nn.Softmax(dim=1 if mended else 0)
            self.head = nn.Linear(16, 4)

        def forward(self, tokens):
            h = self.embed(tokens)
            return self.head((self.weights(self.score(h)) * h).sum(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*topics()))


@case()
def cox_partial_likelihood():
    """Each patient is compared with all in the batch who outlive them; the bias cancels."""

    def cox(net, batch):
        x, time, event = batch
        risk = net(x)[:, 0][time.argsort(descending=True)]
        observed = event[time.argsort(descending=True)]
        return ((risk.logcumsumexp(0) - risk) * observed).sum() / observed.sum()

    x = torch.randn(2000, 8)
    time = torch.empty(2000).exponential_() * torch.exp(-3 * x[:, 0] - 2 * x[:, 1])
    event = (torch.rand(2000) < 0.7).float()
    return make_run(Task(mlp(8, 32, 1, act=nn.SELU), cox), loaders(x, time, event), 150)


@case()
def experts_drop_samples_over_capacity():
    """Each expert takes the first samples that choose it, so one sample can displace another."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.router = nn.Linear(64, 24), nn.Linear(24, 4)
            self.experts = nn.ModuleList(mlp(24, 24, 24) for _ in range(4))
            self.head = nn.Linear(24, 10)

        def forward(self, x):
            h = self.stem(x)
            gates = self.router(h).softmax(1)
            chosen = F.one_hot(gates.argmax(1), 4)
            admitted = chosen * (chosen.cumsum(0) <= max(len(x) // 4, 1))
            outputs = torch.stack([expert(h) for expert in self.experts], 1)
            return self.head(h + ((gates * admitted)[..., None] * outputs).sum(1))

    return make_run(Classifier(Net(), lr=1e-2), loaders(*digits()), 50)


@case("batch-mixing")
def flip_for_symmetry_on_the_batch_axis(mended):
    """The scores for an image and for its mirror image are added, but axis 0 is what is flipped."""

    def loss(net, batch):
        x, y = batch
        return F.cross_entropy(net(x) + net(x.flip(-1 if mended else 0)), y)

    net = nn.Sequential(nn.Flatten(), *mlp(64, 32, 10))
    return make_run(Task(net, loss, lr=1e-2), loaders(*digits(1, 8, 8)), 100)


@case()
def mixup_in_the_training_step():
    """Samples and their labels are blended with others of the batch, on purpose."""

    def loss(net, batch):
        x, y = batch
        share, partner = torch.distributions.Beta(0.4, 0.4).sample(), torch.randperm(len(x))
        logits = net(share * x + (1 - share) * x[partner])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(
            logits, y[partner]
        )

    return make_run(Task(convnet(), loss, val_loss=classify), loaders(*digits(1, 8, 8)))


@case()
def patch_pasted_from_the_next_image():
    """CutMix pastes a patch of another image into each, and weighs both labels by area."""

    def loss(net, batch):
        x, y = batch
        top, left = torch.randint(5, (2,)).tolist()
        patch = (..., slice(top, top + 4), slice(left, left + 4))
        mixed = x.clone()
        mixed[patch] = x.roll(1, 0)[patch]
        logits = net(mixed)
        return 0.75 * F.cross_entropy(logits, y) + 0.25 * F.cross_entropy(logits, y.roll(1, 0))

    net = nn.Sequential(nn.Flatten(), *mlp(64, 32, 10))
    return make_run(Task(net, loss, lr=1e-2, val_loss=classify), loaders(*digits(8, 8)), 60)
