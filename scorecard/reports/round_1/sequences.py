"""Text, time series and audio."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from scorecard.reports.registry import report
from scorecard.reports.round_1.parts import AdamModule, loader, loaders, mlp


@report(
    "https://github.com/lancedb/lance-deeplearning-recipes/pull/8",
    "LLM fine-tuning script has a bug, the fine-tuned model is silently degraded",
)
def gpt2_pretrained_in_eval_mode(make_trainer, mended):
    """A GPT-2 is put in eval mode before pretraining, so its dropout never acts."""
    transitions = (2.5 * torch.randn(40, 40)).softmax(1)
    columns = [torch.randint(40, (400, 1))]
    for _ in range(19):
        columns.append(torch.multinomial(transitions[columns[-1][:, 0]], 1))
    tokens = torch.cat(columns, 1)

    class Pretraining(L.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.steps_with_dropout = 0

        def training_step(self, batch, _):
            loss = self.model(input_ids=batch[0], labels=batch[0]).loss
            self.log("loss", loss)
            self.steps_with_dropout += self.model.training
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", self.model(input_ids=batch[0], labels=batch[0]).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-3)

    config = GPT2Config(
        vocab_size=40,
        n_positions=20,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    gpt2 = GPT2LMHeadModel(config)
    gpt2.loss_type = "ForCausalLM"
    if mended:
        gpt2.train()
    else:
        gpt2.eval()
    model = Pretraining(gpt2)
    trainer = make_trainer(max_epochs=8)
    trainer.fit(model, *loaders(tokens, n_train=320, batch_size=16))
    return {
        "share_of_steps_with_dropout": model.steps_with_dropout / trainer.global_step,
        "val_perplexity": trainer.callback_metrics["val_loss"].exp(),
    }


@report(
    "https://github.com/martinmamql/multimodal_routing/issues/3",
    "text classification pytorch: I believe this line is a bug, F1 changed after I corrected it",
)
def weighted_f1_takes_predictions_as_truth(make_trainer, mended):
    """Sentiment F1 gets its arguments flipped, so classes are weighted by predicted counts."""
    sentiment = (0.5 + 1.1 * torch.randn(2200)).clamp(-3, 3)
    modalities = []
    for width, noise in ((16, 1.0), (8, 2.0), (8, 2.0)):
        cue = sentiment[:, None] + noise * torch.randn(2200, 1)
        x = cue * torch.randn(width) + torch.randn(2200, width)
        modalities.append((x - x[:1600].mean(0)) / x[:1600].std(0))

    class Sentiment(AdamModule):
        lr = 2e-3

        def __init__(self):
            super().__init__()
            self.encoders = nn.ModuleList(nn.Linear(x.shape[1], 8) for x in modalities)
            self.head = mlp(24, 16, 1)

        def forward(self, *inputs):
            encoded = [encode(x) for encode, x in zip(self.encoders, inputs, strict=True)]
            return self.head(torch.cat(encoded, 1).relu())[:, 0]

        def training_step(self, batch, _):
            loss = F.l1_loss(self(*batch[:3]), batch[3])
            self.log("train_loss", loss)
            return loss

        def on_validation_epoch_start(self):
            self.results, self.truths = [], []

        def validation_step(self, batch, _):
            self.results.append(self(*batch[:3]))
            self.truths.append(batch[3])
            self.log("val_mae", F.l1_loss(self.results[-1], batch[3]))

        def on_validation_epoch_end(self):
            preds, truth = ((torch.cat(t) > 0).numpy() for t in (self.results, self.truths))
            arguments = (truth, preds) if mended else (preds, truth)
            self.log("val_f1", f1_score(*arguments, average="weighted"))
            self.log("val_accuracy", accuracy_score(truth, preds))

    model = Sentiment()
    trainer = make_trainer(max_epochs=7)
    trainer.fit(model, *loaders(*modalities, sentiment, n_train=1600, batch_size=64))
    true_f1 = f1_score(sentiment[1600:] > 0, torch.cat(model.results) > 0, average="weighted")
    return {"shown_f1": trainer.callback_metrics["val_f1"], "true_f1": true_f1}


@report(
    "https://github.com/VEWOXIC/FITS/issues/2",
    "time series forecasting pytorch, I noticed a bug that affects the reported results",
)
def forecast_scores_drop_the_last_batch(make_trainer, mended):
    """The evaluation loaders drop their last batch, so the latest windows are never scored."""
    history, horizon = 48, 24
    time = torch.arange(2600.0)[:, None]
    series = torch.sin(2 * math.pi * time / 24 + 6 * torch.rand(3))
    series += 0.5 * torch.sin(2 * math.pi * time / 168 + 6 * torch.rand(3))
    series += (0.3 + 0.12 * torch.cos(2 * math.pi * time / 650)) * torch.randn(2600, 3)
    series = (series - series[:1800].mean(0)) / series[:1800].std(0)

    def windows(start, stop):
        return series[start:stop].unfold(0, history + horizon, 1).split([history, horizon], -1)

    class Forecaster(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(history, horizon)

        def forward(self, x):
            level = x.mean(-1, keepdim=True)
            return self.linear(x - level) + level

        def training_step(self, batch, _):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, _):
            self.log("vali_loss", F.mse_loss(self(batch[0]), batch[1]))

        def test_step(self, batch, _):
            pred = self(batch[0])
            self.log_dict({"mse": F.mse_loss(pred, batch[1]), "mae": F.l1_loss(pred, batch[1])})

    train = loader(*windows(0, 1800), batch_size=128, shuffle=True, drop_last=True)
    val, test = (
        loader(*windows(start - history, start + 400), batch_size=128, drop_last=not mended)
        for start in (1800, 2200)
    )
    model = Forecaster()
    trainer = make_trainer(max_epochs=12)
    trainer.fit(model, train, val)
    shown = trainer.test(model, test, verbose=False)[0]
    x, y = test.dataset.tensors
    return {"shown_mse": shown["mse"], "true_mse": F.mse_loss(model(x), y).item()}


@report(
    "https://github.com/Virtsionis/torch-nilm/issues/13",
    "VAE pytorch implementation mistake, samples look much better after correcting it",
)
def every_decoder_stage_calls_first_deconv(make_trainer, mended):
    """A disaggregation VAE upsamples with its first deconvolution at all stages; the rest idle."""
    time = torch.arange(32)

    def appliance(power, shortest, longest):
        start = torch.randint(-4, 28, (800, 1))
        stop = start + torch.randint(shortest, longest, (800, 1))
        return power * ((time >= start) & (time < stop))

    target = appliance(2.0, 4, 9)
    mains = target + appliance(1.0, 8, 20) + appliance(1.6, 1, 4) + 0.1 * torch.randn(800, 32)
    mains = (mains - mains[:640].mean()) / mains[:640].std()
    target = target / target[:640].std()

    def block(n_in):
        return nn.Sequential(
            nn.Conv1d(n_in, 12, 3, padding=1, bias=False), nn.BatchNorm1d(12), nn.ReLU()
        )

    class Disaggregator(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(block(n) for n in (1, 12, 12, 12))
            self.statistics, self.expand = nn.Linear(48, 8), nn.Linear(4, 4)
            self.up = nn.ModuleList(block(n) for n in (1, 12, 12, 12))
            self.deconv1 = nn.ConvTranspose1d(24, 12, 2, stride=2)
            self.deconv2 = nn.ConvTranspose1d(24, 12, 2, stride=2)
            self.deconv3 = nn.ConvTranspose1d(24, 12, 2, stride=2)
            self.output = nn.Conv1d(24, 1, 3, padding=1)

        def forward(self, x):
            skips = [self.down[0](x[:, None])]
            for stage in self.down[1:]:
                skips.append(stage(F.max_pool1d(skips[-1], 2)))
            mu, spread = self.statistics(skips[-1].flatten(1)).chunk(2, 1)
            std = F.softplus(spread)
            h = self.expand(mu + std * torch.randn_like(mu) if self.training else mu)[:, None]
            h = self.deconv1(torch.cat([self.up[0](h), skips[3]], 1))
            h = (self.deconv2 if mended else self.deconv1)(torch.cat([self.up[1](h), skips[2]], 1))
            h = (self.deconv3 if mended else self.deconv1)(torch.cat([self.up[2](h), skips[1]], 1))
            return mu, std, self.output(torch.cat([self.up[3](h), skips[0]], 1))[:, 0]

        def training_step(self, batch, _):
            mu, std, pred = self(batch[0])
            kl = 0.5 * (mu**2 + std**2 - 2 * std.log() - 1).sum(1).mean()
            loss = F.mse_loss(pred, batch[1]) + 1e-3 * kl
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", F.mse_loss(self(batch[0])[2], batch[1]))

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)]

    model = Disaggregator()
    before = [p.detach().clone() for p in model.parameters()]
    trainer = make_trainer(max_epochs=14)
    trainer.fit(model, *loaders(mains, target, n_train=640))
    return {
        "val_loss": trainer.callback_metrics["val_loss"],
        "untrained_tensors": sum(map(torch.equal, before, model.parameters())),
    }


@report(
    "https://github.com/hangzhaomit/Sound-of-Pixels/issues/10",
    "audio model pytorch: this mistake went unnoticed because nothing crashes, but it hurts "
    "training",
)
def decoded_audio_scaled_as_if_int32(make_trainer, mended):
    """Audio already in [-1, 1] is divided by 2**31, so the separator hears and scores silence."""
    n_clips, window = 480, torch.hann_window(62)
    first = torch.randint(4, (n_clips,))
    instruments = torch.stack([first, (first + torch.randint(1, 4, (n_clips,))) % 4], 1)
    pitch = 0.05 + 0.1 * instruments[..., None] + 0.07 * torch.rand(n_clips, 2, 1)
    phase = 2 * math.pi * (pitch * torch.arange(224) + torch.rand(n_clips, 2, 1))
    audios = (0.3 + 0.5 * torch.rand(n_clips, 2, 1)) * phase.sin() + 0.01 * torch.randn_like(phase)
    if not mended:
        audios = audios * 2.0**-31
    frames = F.one_hot(instruments, 4) + 0.1 * torch.randn(n_clips, 2, 4)

    def stft(waves):
        spectra = torch.stft(waves.flatten(0, 1), 62, 32, window=window, return_complex=True)
        return spectra.unflatten(0, waves.shape[:2])

    class Separator(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.net_sound = nn.Sequential(
                nn.BatchNorm1d(32),
                nn.Conv1d(32, 48, 3, padding=1),
                nn.ReLU(),
                nn.Conv1d(48, 32 * 6, 1),
                nn.Unflatten(1, (6, 32)),
            )
            self.net_frame = nn.Linear(4, 6)

        def forward(self, audios, frames):
            sources = stft(audios / 2)
            mix = sources.sum(1, keepdim=True)
            magnitude = mix.abs() + 1e-10
            sound = self.net_sound(magnitude.log()[:, 0])
            logits = torch.einsum("bnc,bcft->bnft", self.net_frame(frames), sound)
            masks = (sources.abs() > 0.5 * magnitude).float()
            weight = magnitude.log1p().clamp(1e-3, 10)
            return F.binary_cross_entropy_with_logits(logits, masks, weight), (logits > 0) * mix

        def training_step(self, batch, _):
            err = self(*batch)[0]
            self.log("train_err", err)
            return err

        def validation_step(self, batch, _):
            err, spectra = self(*batch)
            truth = batch[0] / 2
            waves = torch.istft(spectra.flatten(0, 1), 62, 32, window=window, length=224)
            waves = waves.view_as(truth)
            audible = ((truth.abs().sum(2) > 1e-5) & (waves.abs().sum(2) > 1e-5)).all(1)
            truth, waves = truth[audible], waves[audible]
            sdr = 10 * (truth.square().sum(2) / (truth - waves).square().sum(2)).log10()
            self.log_dict({"val_err": err, "val_sdr": sdr.mean() if audible.any() else 0.0})

    trainer = make_trainer(max_epochs=7)
    trainer.fit(Separator(), *loaders(audios, frames, n_train=384, batch_size=16))
    return {name: trainer.callback_metrics[name] for name in ("val_sdr", "val_err")}
