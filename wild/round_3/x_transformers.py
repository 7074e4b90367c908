"""x-transformers' models and the wrappers that give their losses."""

from functools import partial

import torch
from lightning import seed_everything
from x_transformers import AutoregressiveWrapper, Decoder, Encoder, TransformerWrapper, XTransformer

from ._data import chains
from ._training import Plain, accuracy, fit, loaders, split


class LanguageModel(Plain):
    def loss(self, tokens):
        return self.model(tokens)


class Translator(Plain):
    def loss(self, source, target):
        return self.model(source, target, mask=torch.ones_like(source, dtype=torch.bool))


def decoder(layers=Decoder):
    seed_everything(0)
    training, (tokens,) = split(chains(2000, 17, vocabulary=32))
    body = layers(dim=48, depth=2, heads=2, attn_dim_head=32, rotary_pos_emb=True)
    network = TransformerWrapper(num_tokens=32, max_seq_len=16, attn_layers=body)
    module = LanguageModel(AutoregressiveWrapper(network))
    fit(module, *loaders(training, (tokens,), 16), epochs=4, gradient_clip_val=0.5)
    # From the past alone, as in generation.
    predicted = torch.stack([network(tokens[:, :n])[:, -1].argmax(1) for n in range(1, 17)], 1)
    return accuracy(predicted, tokens[:, 1:])


def reversal():
    seed_everything(1)
    source = torch.randint(2, 14, (4000, 6))
    training, (x, y) = split(source, torch.cat([torch.ones(4000, 1).long(), source.flip(1)], 1))
    sizes = {"num_tokens": 14, "depth": 1, "heads": 2, "max_seq_len": 7}
    both = {f"{side}_{key}": size for side in ("enc", "dec") for key, size in sizes.items()}
    model = XTransformer(dim=48, tie_token_emb=True, **both)
    fit(Translator(model), *loaders(training, (x, y), 32), epochs=3)
    return accuracy(model.generate(x[:100], y[:100, :1], 6, temperature=0.0), y[:100, 1:])


HEALTHY = {"decoder": decoder, "reversal": reversal}
PLANTED = {"decoder_sees_ahead": (("future-leak", "target-leak"), partial(decoder, Encoder))}
