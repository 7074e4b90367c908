"""Networks that several cases share."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

from scorecard.data import VOCAB


def mlp(*sizes, act=nn.ReLU):
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def conv_features(width=8):
    """Maps 1x8x8 images to 16 * width features."""
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, stride=2, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Flatten(),
    )


def convnet():
    return nn.Sequential(*conv_features(), nn.Linear(128, 10))


def pretrained_features(x, y):
    features = conv_features()
    net = nn.Sequential(features, nn.Linear(128, 10))
    optimizer = Adam(net.parameters(), 1e-2)
    for rows in torch.randint(1000, (50, 32)):
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return features


def encoder_layer(width=32, **kwargs):
    return nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, **kwargs)


def tiny_bert(dropout=0.0):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        num_labels=4,
    )
    return BertForSequenceClassification(config)


class CausalTransformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.position = nn.Embedding(16, width)
        self.block = encoder_layer(width, batch_first=True, norm_first=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCAB, bias=False)

    def attention_mask(self, length):
        return nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens):
        length = tokens.size(1)
        h = self.embed(tokens) + self.position(torch.arange(length, device=tokens.device))
        mask = self.attention_mask(length)
        return self.head(self.norm(self.block(h, None if mask is None else mask.to(h.device))))
