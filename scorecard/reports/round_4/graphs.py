"""Graphs, traffic networks and scheduling."""

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.distributions import Categorical

from scorecard.reports.registry import report
from scorecard.reports.round_4.parts import (
    GCN,
    WithAdam,
    adjacency_of,
    community_graph,
    edge_list,
    loader,
    logged,
    mlp,
    normalized,
    whole,
)

LINK_QUERY = "GCN link prediction pytorch AUC suspiciously high, problem in the example code"


@report(
    "https://github.com/kaize0409/GCN_AnomalyDetection_pytorch/issues/1",
    LINK_QUERY,
    needs_intent=True,
)
def structure_decoder_without_sigmoid(make_trainer, mended):
    """The structure decoder returns raw inner products, where the method has their sigmoid."""
    x, links, _ = community_graph(200, 4, inside=0.2, outside=0.005, signal=1.5)
    links[:10, :10] = 1 - torch.eye(10)
    x[10:20] = x[torch.cdist(x[10:20], x).argmax(1)]
    anomalous = (torch.arange(200) < 20).long()

    class Detector(WithAdam):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.encoder = GCN(32, 32, 32)
            self.attributes = GCN(32, 32, 32)
            self.structure = GCN(32, 16)

        def forward(self, features, adjacency):
            spread = normalized(adjacency)
            hidden = self.encoder(features, spread).relu()
            z = self.structure(hidden, spread)
            rebuilt = (z @ z.T).sigmoid() if mended else z @ z.T
            structure_error = (rebuilt - adjacency - torch.eye(len(z))).norm(dim=1)
            return structure_error, (self.attributes(hidden, spread) - features).norm(dim=1)

        def training_step(self, batch, batch_idx):
            structure, feature = (error.mean() for error in self(*batch))
            loss = 0.2 * structure + 0.8 * feature
            values = {"train_loss": loss, "struct_loss": structure, "feat_loss": feature}
            self.log_dict(values, batch_size=1)
            return loss

        def validation_step(self, batch, batch_idx):
            features, adjacency, labels = batch
            structure, feature = self(features, adjacency)
            self.log("auc", roc_auc_score(labels, 0.2 * structure + 0.8 * feature), batch_size=1)

    trainer = make_trainer(max_epochs=100, check_val_every_n_epoch=10)
    trainer.fit(Detector(), whole(x, links), whole(x, links, anomalous))
    return logged(trainer, "auc", "struct_loss")


@report("https://github.com/pyg-team/pytorch_geometric/pull/2248", LINK_QUERY)
def auc_of_predicted_signs(make_trainer, mended):
    """The AUC of link signs is computed from the predicted labels, not from their probabilities."""
    x, links, camp = community_graph(200, 2, inside=0.2, outside=0.06, signal=0.2)
    edges = edge_list(links)
    friendly = ((camp[edges[:, 0]] == camp[edges[:, 1]]) ^ (torch.rand(len(edges)) < 0.08)).long()
    cut = int(0.8 * len(edges))
    friends, foes = (adjacency_of(edges[:cut][friendly[:cut] == sign], 200) for sign in (1, 0))

    class SignedGCN(WithAdam):
        def __init__(self):
            super().__init__()
            self.register_buffer("friends", F.normalize(friends, p=1))
            self.register_buffer("foes", F.normalize(foes, p=1))
            self.layers = nn.ModuleList([nn.Linear(96, 8), nn.Linear(24, 8)])
            self.discriminator = nn.Linear(8, 2)

        def forward(self, z, pairs):
            for layer in self.layers:
                z = layer(torch.cat([z, self.friends @ z, self.foes @ z], 1)).tanh()
            return self.discriminator(z[pairs[:, 0]] * z[pairs[:, 1]])

        def training_step(self, batch, batch_idx):
            features, pairs, signs = batch
            loss = F.cross_entropy(self(features, pairs), signs)
            self.log("loss", loss, batch_size=len(pairs))
            return loss

        def validation_step(self, batch, batch_idx):
            features, pairs, signs = batch
            logits = self(features, pairs)
            predicted = logits.argmax(1)
            auc = roc_auc_score(signs, logits.softmax(1)[:, 1] if mended else predicted)
            self.log_dict({"auc": auc, "f1": f1_score(signs, predicted)}, batch_size=len(pairs))

    trainer = make_trainer(max_epochs=100, check_val_every_n_epoch=10)
    train, val = whole(x, edges[:cut], friendly[:cut]), whole(x, edges[cut:], friendly[cut:])
    trainer.fit(SignedGCN(), train, val)
    return logged(trainer, "auc", "f1")


@report("https://github.com/pyg-team/pytorch_geometric/issues/264", LINK_QUERY)
def encoder_sees_held_out_edges(make_trainer, mended):
    """The graph autoencoder passes messages over all edges, the held-out ones included."""
    x, links, _ = community_graph(300, 8, inside=0.14, outside=0.002, signal=0.5)
    edges = edge_list(links)
    cut = int(0.85 * len(edges))
    absent = edge_list(1 - links)[: len(edges) - cut]
    known = normalized(adjacency_of(edges[:cut], 300))
    graph = known if mended else normalized(links)

    class Autoencoder(WithAdam):
        def __init__(self):
            super().__init__()
            self.encoder = GCN(32, 32, 16)

        def forward(self, features, adjacency, positive, negative):
            z = self.encoder(features, adjacency)
            pairs = torch.cat([positive, negative])
            labels = (torch.arange(len(pairs)) < len(positive)).float()
            return (z[pairs[:, 0]] * z[pairs[:, 1]]).sum(1), labels

        def training_step(self, batch, batch_idx):
            negative = torch.randint_like(batch[2], 300)
            loss = F.binary_cross_entropy_with_logits(*self(*batch, negative))
            self.log("loss", loss, batch_size=1)
            return loss

        def validation_step(self, batch, batch_idx):
            scores, labels = self(*batch)
            self.log("auc", roc_auc_score(labels, scores), batch_size=1)

    model, trainer = Autoencoder(), make_trainer(max_epochs=100, check_val_every_n_epoch=10)
    trainer.fit(model, whole(x, graph, edges[:cut]), whole(x, graph, edges[cut:], absent))
    scores, labels = model(x, known, edges[cut:], absent)
    return {**logged(trainer, "auc"), "true_auc": roc_auc_score(labels, scores.detach())}


@report(
    "https://github.com/tsy935/graphs4mer/issues/2",
    "traffic flow prediction pytorch: I believe there is an error here, it changes the MAE and "
    "RMSE you report",
    needs_intent=True,
)
def error_averaged_over_horizons(make_trainer, mended):
    """The MAE that stands for the twelfth step ahead is the mean over all twelve steps."""
    road = normalized(adjacency_of(torch.arange(8).unfold(0, 2, 1), 8))
    jams = [torch.zeros(8)]
    for shock in torch.randn(1999, 8):
        jams.append(0.95 * (0.7 * jams[-1] + 0.3 * road @ jams[-1]) + shock)
    daily = torch.sin(torch.arange(2000)[:, None] * torch.pi / 24 + torch.rand(8))
    speed = 60 + 5 * daily + torch.stack(jams)
    mean, std = speed[:1500].mean(), speed[:1500].std()
    train, val = (((part - mean) / std).unfold(0, 24, 1) for part in speed.split(1500))

    class Forecaster(WithAdam):
        def __init__(self):
            super().__init__()
            self.temporal = mlp(12, 32, 32)
            self.spatial = GCN(32, 32)
            self.head = nn.Linear(32, 12)

        def forward(self, past):
            hidden = self.temporal(past)
            return self.head((hidden + self.spatial(hidden, road)).relu())

        def training_step(self, batch, batch_idx):
            past, future = batch
            loss = F.l1_loss(self(past), future)
            self.log("train/loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            past, future = batch
            errors = std * (self(past) - future).abs()
            self.log("val/mae", errors[..., -1].mean() if mended else errors.mean())

    model, trainer = Forecaster(), make_trainer(max_epochs=8)
    trainer.fit(model, loader(*train.split(12, -1), shuffle=True), loader(*val.split(12, -1)))
    last_step = std * (model(val[..., :12])[..., -1] - val[..., -1]).abs().mean().detach()
    return {**logged(trainer, "val/mae"), "mae_at_12": last_step}


@report(
    "https://github.com/zcaicaros/L2D/issues/5",
    "PPO pytorch implementation question: isn't this update wrong? reward curve improves when "
    "changed",
)
def advantages_broadcast_to_a_square(make_trainer, mended):
    """PPO subtracts a column of values from a row of returns, so the advantages form a square."""
    jobs = 8

    class Dispatcher(WithAdam):
        """Orders jobs, each a duration and a weight, for the least weighted completion time."""

        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.actor = mlp(2, 32, 1)
            self.critic = nn.Sequential(mlp(2, 32, 16), mlp(16, 32, 1))

        def policy(self, problem, waiting):
            scores = self.actor(4 * problem - 2).squeeze(-1)
            return Categorical(logits=scores.masked_fill(~waiting, -1e8), validate_args=False)

        def value(self, problem, waiting):
            return self.critic[1]((self.critic[0](problem) * waiting[..., None]).sum(-2) / jobs)

        @torch.no_grad()
        def roll_out(self, problems, greedy):
            waiting, steps = torch.ones(problems.shape[:2], dtype=torch.bool), []
            for _ in range(jobs):
                policy = self.policy(problems, waiting)
                action = policy.logits.argmax(1) if greedy else policy.sample()
                duration = problems[..., 0].gather(1, action[:, None]).squeeze(1)
                reward = -duration * (problems[..., 1] * waiting).sum(1) / jobs
                steps.append((waiting, action, policy.log_prob(action), reward))
                waiting = waiting.scatter(1, action[:, None], False)
            return [torch.stack(column, 1) for column in zip(*steps, strict=True)]

        def episode_loss(self, problem, waiting, actions, old_log_probs, rewards):
            returns = rewards.flip(0).cumsum(0).flip(0)
            policy, values = self.policy(problem, waiting), self.value(problem, waiting)
            advantages = returns - (values.squeeze(-1) if mended else values).detach()
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
            value_loss = F.mse_loss(values.squeeze(-1), returns)
            return (value_loss - 2 * gain - 0.001 * policy.entropy()).mean()

        def training_step(self, batch, batch_idx):
            (problems,) = batch
            memory, optimizer = self.roll_out(problems, greedy=False), self.optimizers()
            for _ in range(2):
                episodes = zip(problems, *memory, strict=True)
                loss = torch.stack([self.episode_loss(*episode) for episode in episodes]).mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
            self.log_dict({"loss": loss, "reward": memory[-1].sum(1).mean()})

        def validation_step(self, batch, batch_idx):
            self.log("val_cost", -self.roll_out(batch[0], greedy=True)[-1].sum(1).mean())

    problems = 0.05 + 0.95 * torch.rand(520, jobs, 2)
    train = loader(problems[:320], batch_size=4, shuffle=True)
    model, trainer = Dispatcher(), make_trainer(max_epochs=1, val_check_interval=10)
    trainer.fit(model, train, loader(problems[320:], batch_size=200))
    sampled_cost = -model.roll_out(problems[320:], greedy=False)[-1].sum(1).mean()
    return {**logged(trainer, "val_cost"), "sampled_cost": sampled_cost}
