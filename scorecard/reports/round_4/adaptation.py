"""Adapting to a new domain or a new subject."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from scorecard.reports.registry import report
from scorecard.reports.round_4.parts import (
    BandPower,
    Classifier,
    WithAdam,
    accuracy,
    digits,
    eeg_trials,
    loader,
    logged,
    mlp,
    pretrain,
)

FEW_SHOT_QUERY = (
    "possible mistake in few-shot meta-learning pytorch code, accuracy differs after correcting it"
)
DOMAIN_QUERY = (
    "domain adaptation pytorch code: suspected bug in main training function, author replies it "
    "was an oversight"
)


@report("https://github.com/tiehangd/MUPS-EEG/issues/2", FEW_SHOT_QUERY)
def validation_cut_from_shortened_test_set(make_trainer, mended):
    """The test set is shortened first and validation is cut from the rest, so the two overlap."""
    x, y = eeg_trials(1100, torch.randn(8, 4), noise=5.0)
    test_rows = torch.arange(800, 1100)
    if mended:
        val_rows, test_rows = test_rows[:100], test_rows[100:]
    else:
        test_rows = test_rows[100:]
        val_rows = test_rows[:100]

    model = Classifier(nn.Sequential(BandPower(), nn.Linear(16, 4)))
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    trainer = make_trainer(max_epochs=15, enable_checkpointing=True, callbacks=[best])
    trainer.fit(model, loader(x[:800], y[:800], shuffle=True), loader(x[val_rows], y[val_rows]))
    trainer.test(model, loader(x[test_rows], y[test_rows]), ckpt_path="best", verbose=False)
    return {
        **logged(trainer, "test_acc"),
        "best_val_acc": best.best_model_score,
        "test_share_used_to_select": torch.isin(test_rows, val_rows).float().mean(),
    }


def episodes(trials, labels, count, shots=2, queries=4):
    """Support and query sets, drawn afresh for each episode from one subject's trials."""
    pools = [(labels == label).nonzero()[:, 0] for label in range(4)]
    drawn = []
    for _ in range(count):
        rows = torch.stack([pool[torch.randperm(len(pool))[: shots + queries]] for pool in pools])
        support, query = rows[:, :shots].flatten(), rows[:, shots:].flatten()
        drawn.append((trials[support], labels[support], trials[query], labels[query]))
    return drawn


@report("https://github.com/tiehangd/MUPS-EEG/issues/3", FEW_SHOT_QUERY)
def evaluation_episodes_keep_their_updates(make_trainer, mended):
    """Each evaluation episode tunes the model's own head, and later episodes start from that."""
    common = torch.randn(8, 4)
    subjects = [eeg_trials(120, common + torch.randn(8, 4), noise=2.0) for _ in range(9)]
    train = [episode for subject in subjects[:8] for episode in episodes(*subject, count=8)]
    val = episodes(*subjects[8], count=30)

    class MetaLearner(WithAdam):
        def __init__(self):
            super().__init__()
            self.encoder = BandPower()
            self.head = nn.Linear(16, 4)

        def training_step(self, batch, batch_idx):
            support, support_labels, query, query_labels = batch
            features, fast = self.encoder(support), list(self.head.parameters())
            for _ in range(2):
                inner = F.cross_entropy(F.linear(features, *fast), support_labels)
                grads = torch.autograd.grad(inner, fast, create_graph=True)
                fast = [weight - 0.05 * grad for weight, grad in zip(fast, grads, strict=True)]
            logits = F.linear(self.encoder(query), *fast)
            loss = F.cross_entropy(logits, query_labels)
            self.log_dict({"loss": loss, "acc": accuracy(logits, query_labels)}, batch_size=1)
            return loss

        def validation_step(self, batch, batch_idx):
            support, support_labels, query, query_labels = batch
            head = copy.deepcopy(self.head) if mended else self.head
            features, optimizer = self.encoder(support), torch.optim.Adam(head.parameters(), 5e-3)
            with torch.enable_grad():
                for _ in range(10):
                    optimizer.zero_grad()
                    F.cross_entropy(head(features), support_labels).backward()
                    optimizer.step()
            optimizer.zero_grad()
            logits = head(self.encoder(query))
            self.log("val_loss", F.cross_entropy(logits, query_labels), batch_size=1)
            self.log("val_acc", accuracy(logits, query_labels), batch_size=1)

    trainer = make_trainer(max_epochs=3, inference_mode=False)
    train = DataLoader(train, batch_size=None, shuffle=True)
    trainer.fit(MetaLearner(), train, DataLoader(val, batch_size=None))
    return logged(trainer, "val_acc", "val_loss")


@report("https://github.com/corenel/pytorch-adda/pull/29", DOMAIN_QUERY)
def target_images_left_in_bytes(make_trainer, mended):
    """Source images are loaded in [0, 1] and target images in [0, 255], then normalized alike."""
    x, y = digits()
    blurred = F.avg_pool2d(x[768:].view(-1, 1, 8, 8), 3, 1, 1).flatten(1)
    target = (0.5 * x[768:] + 0.5 * blurred).sqrt() * (1 if mended else 255)
    source, target = (x[:768] - 0.5) / 0.5, (target - 0.5) / 0.5
    net = nn.Sequential(mlp(64, 64, 32), nn.Sequential(nn.ReLU(), nn.Linear(32, 10)))
    pretrain(net, source, y[:768], steps=150, lr=3e-3)

    class Adversarial(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.target_encoder = copy.deepcopy(net[0])
            self.source_encoder, self.classifier = net.requires_grad_(False).eval()
            self.critic = mlp(32, 64, 2)

        def training_step(self, batch, batch_idx):
            (source_images,), (target_images,) = batch
            encoder_optimizer, critic_optimizer = self.optimizers()
            real, fake = self.source_encoder(source_images), self.target_encoder(target_images)
            domain = (torch.arange(len(real) + len(fake)) < len(real)).long()
            guess = self.critic(torch.cat([real, fake.detach()]))
            d_loss = F.cross_entropy(guess, domain)
            critic_optimizer.zero_grad()
            self.manual_backward(d_loss)
            critic_optimizer.step()

            g_loss = F.cross_entropy(self.critic(fake), torch.ones(len(fake), dtype=torch.long))
            encoder_optimizer.zero_grad()
            self.manual_backward(g_loss)
            encoder_optimizer.step()
            self.log_dict({"d_loss": d_loss, "g_loss": g_loss, "acc": accuracy(guess, domain)})

        def validation_step(self, batch, batch_idx):
            images, labels = batch
            logits = self.classifier(self.target_encoder(images))
            self.log("val_loss", F.cross_entropy(logits, labels))
            self.log("val_acc", accuracy(logits, labels))

        def configure_optimizers(self):
            return [
                torch.optim.Adam(self.target_encoder.parameters(), 2e-4, betas=(0.5, 0.9)),
                torch.optim.Adam(self.critic.parameters(), 2e-3, betas=(0.5, 0.9)),
            ]

    trainer = make_trainer(max_epochs=12)
    train = [loader(source, shuffle=True), loader(target[:768], shuffle=True)]
    trainer.fit(Adversarial(), train, loader(target[768:], y[1536:]))
    source_only = accuracy(net(target[768:]), y[1536:])
    return {**logged(trainer, "val_acc", "val_loss"), "source_only_acc": source_only}


@report("https://github.com/facebookresearch/DomainBed/issues/97", DOMAIN_QUERY, needs_intent=True)
def unlabelled_splits_filtered_twice(make_trainer, mended):
    """The test domains' unlabelled splits are filtered again by position, which drops one."""
    x, y = digits()
    test_envs = [1, 2]
    backgrounds = 0.5 * torch.randn(3, 64)
    rows = torch.arange(1792).split([640, 576, 576])
    envs = [(x[part] + ground, y[part]) for part, ground in zip(rows, backgrounds, strict=True)]
    unlabelled = [images[:384] for i, (images, _) in enumerate(envs) if i in test_envs]
    uda_loaders = [
        loader(images, shuffle=True)
        for i, images in enumerate(unlabelled)
        if mended or i in test_envs
    ]

    def moment_gap(first, second):
        means = F.mse_loss(first.mean(0), second.mean(0))
        return means + F.mse_loss(first.T.cov(), second.T.cov())

    class Aligner(WithAdam):
        def __init__(self):
            super().__init__()
            self.featurizer = mlp(64, 64, 32)
            self.classifier = nn.Linear(32, 10)

        def training_step(self, batch, batch_idx):
            (images, labels), *others = batch
            features = self.featurizer(images)
            loss = F.cross_entropy(self.classifier(features), labels)
            gaps = [moment_gap(features, self.featurizer(other)) for (other,) in others]
            penalty = torch.stack(gaps).mean()
            self.log_dict({"loss": loss, "penalty": penalty})
            return loss + penalty

        def validation_step(self, batch, batch_idx, dataloader_idx):
            images, labels = batch
            right = accuracy(self.classifier(self.featurizer(images)), labels)
            self.log(f"env{dataloader_idx}_out_acc", right, add_dataloader_idx=False)

    train = [loader(*(t[:512] for t in envs[0]), shuffle=True), *uda_loaders]
    val = [loader(images[-128:], labels[-128:]) for images, labels in envs]
    trainer = make_trainer(max_epochs=25, check_val_every_n_epoch=5)
    trainer.fit(Aligner(), train, val)
    return logged(trainer, "env0_out_acc", "env1_out_acc", "env2_out_acc")
