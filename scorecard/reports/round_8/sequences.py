"""Reports from text, audio and time series."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from scorecard.reports.registry import report
from scorecard.reports.round_7.parts import Learner, accuracy, loader, loaders, logged, mlp

WORDS = 12
START = WORDS


def sentences(count, length=8):
    """Words that count upwards from a random first word, by one or by two."""
    first, stride = torch.randint(WORDS, (count, 1)), torch.randint(1, 3, (count, 1))
    return (first + stride * torch.arange(length)) % WORDS


class Decoder(nn.Module):
    """A recurrent decoder that starts from an encoding of the source."""

    def __init__(self, features, outputs=WORDS):
        super().__init__()
        self.encoder = mlp(features, 32, 32)
        self.embedding = nn.Embedding(WORDS + 1, 16)
        self.rnn = nn.GRU(16, 32, batch_first=True)
        self.head = nn.Linear(32, outputs)

    def forward(self, source, target):
        before = F.pad(target[:, :-1], (1, 0), value=START)
        return self.head(self.rnn(self.embedding(before), self.encoder(source).tanh()[None])[0])

    def generate(self, source, length):
        words = torch.zeros(len(source), length, dtype=torch.long)
        for place in range(length):
            words[:, place] = self(source, words)[:, place, :WORDS].argmax(1)
        return words


@report(
    "https://github.com/huggingface/transformers/pull/13132",
    "fix silent bug that degraded fine-tuning quality of language model, loss looked normal",
)
def stream_logits_and_labels_flattened_in_different_orders(make_trainer, mended):
    """Logits are flattened batch first and their labels stream first, so the rows do not match."""
    streams = 2

    class Streams(Learner):
        def loss(self, source, target):
            logits = self(source, target).unflatten(2, (streams, WORDS)).transpose(1, 2)
            labels = target.expand(streams, -1, -1)
            if mended:
                logits = logits.transpose(0, 1)
            return F.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1))

    def examples(count):
        target = sentences(count)
        return F.one_hot(target[:, :2], WORDS).flatten(1).float(), target

    train, val = examples(1024), examples(256)
    model = Streams(Decoder(2 * WORDS, streams * WORDS), lr=1e-2)
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, *loaders(train, val, 32))
    right = model.net.generate(val[0], 8) == val[1]
    return logged(trainer, "val_loss") | {"generated_acc": right.float().mean()}


@report(
    "https://github.com/MikeWangWZHL/EEG-To-Text/issues/5",
    "While reading your code I noticed this line looks wrong, does it affect the results "
    "reported in the paper? You are right, thanks. speech audio pytorch",
)
def decoded_text_scored_with_the_answer_fed_in(make_trainer, mended):
    """Test sentences are read off a teacher-forced pass, not generated, and score too well."""
    signatures = torch.randn(WORDS, 16)

    def recordings(count):
        target = sentences(count)
        return signatures[target[:, 0]] + 1.5 * torch.randn(count, 16), target

    class Reader(Learner):
        def loss(self, signal, target):
            return F.cross_entropy(self(signal, target).transpose(1, 2), target)

        def test_step(self, batch, batch_idx):
            signal, target = batch
            if mended:
                words = self.net.generate(signal, target.shape[1])
            else:
                words = self(signal, target).argmax(2)
            self.log("test_word_acc", (words == target).float().mean())

    train, val, test = recordings(2048), recordings(256), recordings(256)
    model, trainer = Reader(Decoder(16), lr=1e-2), make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(train, val))
    (scores,) = trainer.test(model, loader(test), verbose=False)
    return scores | {"generated_acc": (model.net.generate(test[0], 8) == test[1]).float().mean()}


@report(
    "https://github.com/UCSD-E4E/acoustic-multiclass-training/pull/158",
    "speaker or sound classification pytorch accuracy is worse than it should be, "
    "found a bug, here is the line and why",
)
def mixup_also_blends_the_evaluation_clips(make_trainer, mended):
    """The data set mixes clips whatever its split, so the model is scored on blends."""
    species, time = 8, torch.arange(128) / 128

    def spectrum(wave):
        return torch.fft.rfft(wave).abs() / 16

    class Calls(Dataset):
        def __init__(self, count, train):
            self.train = train
            self.labels = torch.randint(species, (count,))
            pitch = 8 + 5 * self.labels[:, None] + torch.randn(count, 1)
            self.waves = torch.sin(2 * torch.pi * (pitch * time + torch.rand(count, 1)))
            self.waves += torch.randn_like(self.waves)
            self.targets = F.one_hot(self.labels, species).float()

        def __len__(self):
            return len(self.waves)

        def __getitem__(self, index):
            wave, target = self.waves[index], self.targets[index]
            if (self.train or not mended) and torch.rand(()) < 0.5:
                other, share = torch.randint(len(self), ()).item(), torch.rand(()).item()
                wave, target = (
                    wave.lerp(self.waves[other], share),
                    target.lerp(self.targets[other], share),
                )
            return spectrum(wave), target

    class Listener(Learner):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("val_acc", accuracy(self(batch[0]), batch[1].argmax(1)))

    train, val = Calls(768, train=True), Calls(384, train=False)
    model, trainer = Listener(mlp(65, 48, species)), make_trainer(max_epochs=8)
    trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 64))
    clean = accuracy(model(spectrum(val.waves)), val.labels)
    return logged(trainer, "val_loss", "val_acc") | {"acc_on_clean_clips": clean}


@report(
    "https://github.com/pytorch/examples/pull/222",
    "LSTM pytorch example gives poor predictions, the code is wrong because, explanation "
    "of the mistake",
    needs_intent=True,
)
def cell_state_passed_on_as_the_output(make_trainer, mended):
    """Stacked LSTM cells hand on their cell state, not their output, so the output gate is lost."""

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells = nn.ModuleList([nn.LSTMCell(1, 16), nn.LSTMCell(16, 16)])
            self.head = nn.Linear(16, 1)

        def forward(self, series):
            states, outputs = [None, None], []
            for x in series.split(1, dim=1):
                for depth, cell in enumerate(self.cells):
                    hidden, memory = states[depth] = cell(x, states[depth])
                    x = hidden if mended else memory
                outputs.append(self.head(x))
            return torch.cat(outputs, 1)

    class Forecaster(Learner):
        def loss(self, past, future):
            return F.mse_loss(self(past), future)

    def waves(count, length=12):
        series = torch.sin(0.5 * torch.arange(length + 1) + 2 * torch.pi * torch.rand(count, 1))
        return series[:, :-1], series[:, 1:]

    model, trainer = Forecaster(Stack(), lr=1e-2), make_trainer(max_epochs=10)
    trainer.fit(model, *loaders(waves(512), waves(128), 32))
    with torch.no_grad():
        return logged(trainer, "val_loss") | {"loss_on_long_series": model.loss(*waves(128, 100))}
