"""Speech, market tables, molecules and mixed modalities."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.regression import R2Score

from scorecard.reports.registry import report

from .parts import Classifier, Learner, digits, held_out_accuracy, logged, mlp, split

TOO_GOOD = (
    "validation score suspiciously good in forecasting model, "
    "turned out to be a bug in the pytorch code"
)
AUDIO = "audio model pytorch loss stays flat, after debugging for days the culprit was this line"


@report("https://github.com/pliang279/MultiBench/issues/26", TOO_GOOD)
def validation_switches_back_to_training_mode(make_trainer, mended):
    """The validation step calls ``train`` before its forward pass, which turns dropout back on."""

    class LateFusion(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoders = nn.ModuleList(mlp(32, 48, 24, dropout=0.2) for _ in range(2))
            self.head = mlp(48, 48, 10, dropout=0.2)

        def forward(self, *views):
            codes = [encoder(view) for encoder, view in zip(self.encoders, views, strict=True)]
            return self.head(torch.cat(codes, 1))

    class Supervised(Classifier):
        def validation_step(self, batch, batch_idx):
            if not mended:
                self.net.train()
            self.step(batch, "val")

    x, y = digits()
    train, val = split(*x.flatten(1).chunk(2, 1), y, n_train=1280)
    model = Supervised(LateFusion())
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, train, val)
    return logged(trainer, "val_acc") | {"true_acc": held_out_accuracy(model, val)}


@report("https://github.com/microsoft/qlib/pull/329", TOO_GOOD)
def best_score_starts_at_plus_infinity(make_trainer, mended):
    """No epoch beats a best score of infinity, so training stops early and keeps no best epoch."""
    x = torch.randn(1792, 12)
    y = x[:, 0] * x[:, 1] + (2 * x[:, 2]).sin() + 0.5 * x[:, 3] + 0.3 * torch.randn(len(x))

    class Forecaster(Learner):
        best_score = -math.inf if mended else math.inf
        best_weights = None
        stale = 0

        def training_step(self, batch, batch_idx):
            loss = F.mse_loss(self(batch[0]).squeeze(1), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            loss = F.mse_loss(self(batch[0]).squeeze(1), batch[1])
            self.log_dict({"val_loss": loss, "val_score": -loss})

        def on_train_epoch_end(self):
            score = self.trainer.callback_metrics["val_score"].item()
            if score > self.best_score:
                self.best_score, self.stale = score, 0
                self.best_weights = copy.deepcopy(self.net.state_dict())
            else:
                self.stale += 1
                if self.stale >= 5:
                    self.trainer.should_stop = True

        def on_train_end(self):
            if self.best_weights is not None:
                self.net.load_state_dict(self.best_weights)

    model = Forecaster(mlp(12, 64, 1))
    trainer = make_trainer(max_epochs=15)
    trainer.fit(model, *split(x, y / y.std(), n_train=1280, batch_size=64))
    return logged(trainer, "val_loss") | {"epochs": trainer.current_epoch}


@report("https://github.com/ICDM-UESTC/DOSE/pull/2", AUDIO)
def input_dropout_overwrites_the_target(make_trainer, mended):
    """Clips are swapped for noise in place, and the same tensor then serves as the clean target."""
    phase = torch.arange(96) * torch.empty(832, 3, 1).uniform_(0.05, 0.4)
    clean = (phase + 2 * math.pi * torch.rand(832, 3, 1)).sin().sum(1) / 1.5**0.5
    noisy = clean + 0.7 * torch.randn_like(clean)
    levels = torch.cumprod(1 - torch.linspace(1e-4, 0.035, 50), 0)

    class Enhancer(Learner):
        def forward(self, audio, condition, step):
            level = levels[step, None].expand_as(audio)
            diffused = level.sqrt() * audio + (1 - level).sqrt() * torch.randn_like(audio)
            return self.net(torch.stack([diffused, condition, level], 1)).squeeze(1)

        def training_step(self, batch, batch_idx):
            audio, condition = batch
            target = audio.clone() if mended else audio
            for i in (torch.rand(len(audio)) < 0.5).nonzero().flatten():
                audio[i] = torch.randn_like(audio[i])
            loss = F.mse_loss(self(audio, condition, torch.randint(50, (len(audio),))), target)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            audio, condition = batch
            error = F.mse_loss(self(condition, condition, torch.full((len(audio),), 35)), audio)
            self.log_dict({"val_loss": error, "val_snr": 10 * (audio.var() / error).log10()})

    net = nn.Sequential(
        nn.Conv1d(3, 16, 7, padding=3),
        nn.SiLU(),
        nn.Conv1d(16, 16, 5, padding=4, dilation=2),
        nn.SiLU(),
        nn.Conv1d(16, 1, 1),
    )
    trainer = make_trainer(max_epochs=6)
    trainer.fit(Enhancer(net), *split(clean, noisy, n_train=640, batch_size=16))
    return logged(trainer, "val_loss", "val_snr")


@report("https://github.com/auspicious3000/autovc/pull/94", AUDIO)
def spectrogram_loss_broadcasts_over_the_batch(make_trainer, mended):
    """The output keeps a channel axis, so each reconstruction is compared with every utterance."""
    bins, speakers = 20, 4
    speaker = torch.randint(speakers, (264,))
    content = F.interpolate(torch.randn(264, 4, 6), size=24, mode="linear").transpose(1, 2)
    mels = content @ torch.randn(4, bins) + torch.randn(speakers, bins)[speaker, None]
    mels = mels / mels.std() + 0.1 * torch.randn_like(mels)

    class AutoVc(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(bins + speakers, 48, 6)
            self.decoder = mlp(6 + speakers, 48, bins)
            self.postnet = nn.Conv1d(bins, bins, 5, padding=2)

        def encode(self, mel, voice):
            return self.encoder(torch.cat([mel, voice], -1)).tanh()

        def forward(self, mel, voice):
            code = self.encode(mel, voice)
            rough = self.decoder(torch.cat([code, voice], -1))
            fine = rough + self.postnet(rough.transpose(1, 2)).transpose(1, 2)
            return rough.unsqueeze(1), fine.unsqueeze(1), code

    class Converter(Learner):
        def step(self, batch, stage):
            mel, voice = batch
            rough, fine, code = self(mel, voice)
            again = self.net.encode(fine.squeeze(1), voice)
            if mended:
                rough, fine = rough.squeeze(1), fine.squeeze(1)
            terms = {
                f"{stage}/loss_id": F.mse_loss(mel, rough),
                f"{stage}/loss_id_psnt": F.mse_loss(mel, fine),
                f"{stage}/loss_cd": F.l1_loss(code, again),
            }
            self.log_dict(terms)
            return sum(terms.values())

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val")

    voices = F.one_hot(speaker, speakers).float()[:, None].repeat(1, 24, 1)
    model = Converter(AutoVc())
    trainer = make_trainer(max_steps=300, val_check_interval=0.5)
    trainer.fit(model, *split(mels[64:], voices[64:], n_train=160, batch_size=2, val_batch_size=2))
    with torch.no_grad():
        error = F.mse_loss(model(mels[:64], voices[:64])[1].squeeze(1), mels[:64])
    return logged(trainer, "val/loss_id_psnt") | {"true_error": error}


@report(
    "https://github.com/ntua-unit-of-control-and-informatics/jaqpotpy/issues/2",
    "molecular property prediction with pytorch geometric, "
    "spotted an error that changes the benchmark numbers",
)
def column_of_predictions_against_flat_targets(make_trainer, mended):
    """The criterion gets (N, 1) predictions and (N,) targets, and so averages over all pairs."""
    molecules, size = 1024, 10
    atoms = F.one_hot(torch.randint(5, (molecules, size)), 5).float()
    bonds = (torch.rand(molecules, size, size) < 0.06).triu(2) + torch.ones(size - 1).diag(1)
    bonds = bonds + bonds.mT + torch.eye(size)
    degree = bonds.sum(-1, keepdim=True)
    bonds = bonds / (degree * degree.mT).sqrt()
    y = (bonds @ atoms @ torch.randn(5)).tanh().sum(1)
    y = (y - y.mean()) / y.std() + 0.2 * torch.randn(molecules)

    class Gcn(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(5, 32), nn.Linear(32, 32)])
            self.out = nn.Linear(32, 1)

        def forward(self, x, adjacency):
            for layer in self.layers:
                x = layer(adjacency @ x).relu()
            return self.out(x.mean(1))

    class Regressor(Learner):
        def __init__(self):
            super().__init__(Gcn(), 5e-3)
            self.criterion = nn.MSELoss()
            self.r2 = R2Score()

        def loss(self, out, target):
            return self.criterion(out, target.unsqueeze(1) if mended else target)

        def training_step(self, batch, batch_idx):
            loss = self.loss(self(*batch[:2]), batch[2])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            out = self(*batch[:2])
            self.r2.update(out.flatten(), batch[2])
            self.log("val_loss", self.loss(out, batch[2]))
            self.log("val_r2", self.r2)

    trainer = make_trainer(max_epochs=8)
    trainer.fit(Regressor(), *split(atoms, bonds, y, n_train=768))
    return logged(trainer, "val_loss", "val_r2")
