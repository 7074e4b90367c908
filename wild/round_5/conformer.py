"""A Conformer on made-up spectrograms, which transcribes them or spots a keyword."""

from functools import partial

import torch
from conformer import Conformer
from lightning import seed_everything
from torch import nn
from torch.nn import functional as F

from wild.round_3._training import Plain, accuracy, fit, split

from ._training import Classifier, feed

BANDS, SOUNDS, SPOKEN, FRAMES = 20, 10, 5, 4


def speech(said):
    """Each sound is a spectrum that swells and fades over a few frames."""
    swell = torch.hann_window(FRAMES + 1)[1:, None]
    clean = (torch.randn(SOUNDS + 1, BANDS)[said].unsqueeze(2) * swell).flatten(1, 2)
    return clean + 0.7 * torch.randn_like(clean)


def encoder():
    blocks = Conformer(32, depth=2, dim_head=16, heads=2, ff_mult=2, conv_kernel_size=7)
    return nn.Sequential(nn.Linear(BANDS, 32), blocks)


class Transcriber(Plain):
    def loss(self, x, said):
        scores = self.model(x).log_softmax(2).transpose(0, 1)
        return F.ctc_loss(scores, said, [len(scores)] * len(x), [SPOKEN] * len(x))


class Spotter(nn.Module):
    def __init__(self, detaches):
        super().__init__()
        self.encoder, self.head, self.detaches = encoder(), nn.Linear(32, SOUNDS), detaches

    def forward(self, x):
        pooled = self.encoder(x).mean(1)
        return self.head(pooled.detach() if self.detaches else pooled)


def transcription():
    seed_everything(0)
    said = torch.randint(1, SOUNDS + 1, (1200, SPOKEN))
    training, (x, said) = split(speech(said), said)
    module = Transcriber(nn.Sequential(encoder(), nn.Linear(32, SOUNDS + 1)), 2e-3)
    fit(module, *feed(training, (x, said), 16), epochs=4, gradient_clip_val=5.0)
    paths = [path.unique_consecutive() for path in module.model(x).argmax(2)]
    right = [torch.equal(path[path > 0], words) for path, words in zip(paths, said, strict=True)]
    return {"whole utterances": sum(right) / len(right), "guessing": SOUNDS**-SPOKEN}


def keywords(detaches=False):
    """Each keyword is three sounds, between two random ones."""
    seed_everything(1)
    y, said = torch.randint(SOUNDS, (1200,)), torch.randint(1, SOUNDS + 1, (1200, SPOKEN))
    said[:, 1:4] = torch.randint(1, SOUNDS + 1, (SOUNDS, 3))[y]
    training, (x, y) = split(speech(said), y)
    module = Classifier(Spotter(detaches))
    fit(module, *feed(training, (x, y), 16), epochs=4)
    return accuracy(module.model(x).argmax(1), y)


HEALTHY = {"transcription": transcription, "keywords": keywords}
PLANTED = {"keywords_detached": (("no-gradient",), partial(keywords, detaches=True))}
