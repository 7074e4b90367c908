"""Models that read the token they should predict, and ones that may rightly look ahead."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW

from scorecard.architectures import RecurrentLanguageModel, Seq2Seq, TemporalConvNet
from scorecard.data import VOCAB, chain, loaders, time_major, topics
from scorecard.losses import classify
from scorecard.modules import FineTuner, LanguageModel, Task
from scorecard.networks import CausalTransformer, tiny_bert
from scorecard.registry import case, make_run


@case(
    "future-leak",
    "net.block",
    "https://github.com/alex-matton/causal-transformer-decoder/issues/1",
    essential=True,
)
def decoder_without_causal_mask(mended=False):
    """No causal mask is passed, so each position reads the token it should predict."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            return super().attention_mask(length) if mended else None

    data = loaders(input_ids=chain(length=9), batch_size=24)
    return make_run(LanguageModel(Net()), data, 250)


@case()
def masked_language_model():
    """Attention looks both ways, and most targets are the ignore index."""
    from transformers import BertForMaskedLM

    config = tiny_bert().config
    config.vocab_size = VOCAB + 1
    tokens = topics(signal=0.95)[0]
    hidden = torch.rand(tokens.shape) < 0.2
    inputs, labels = tokens.masked_fill(hidden, VOCAB), tokens.masked_fill(~hidden, -100)
    data = loaders(input_ids=inputs, labels=labels)
    return make_run(FineTuner(BertForMaskedLM(config), lr=5e-3), data, 120)


@case()
def teacher_forced_translation():
    """The decoder's input is the shifted target, and the encoder rightly sees the whole source."""
    source = torch.randint(1, 12, (2000, 4))
    data = loaders(source, F.pad(source + 12, (1, -1)), source + 12)
    return make_run(Task(Seq2Seq(), classify, lr=1e-2), data, 120)


@case()
def small_t5():
    """An encoder-decoder with shared embeddings and dropout, which shifts its own labels."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCAB,
        d_model=32,
        d_kv=16,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    source = torch.randint(2, 14, (2000, 4))
    data = loaders(input_ids=source, labels=source.sort(1).values + 14, batch_size=16)
    return make_run(FineTuner(T5ForConditionalGeneration(config), lr=5e-3), data, 100)


@case("future-leak", "net.block")
def causal_mask_off_by_one(mended=False):
    """The mask starts one diagonal too high, so each position sees exactly the next token."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            return torch.ones(length, length, dtype=torch.bool).triu(1 if mended else 2)

    data = loaders(input_ids=chain(length=8), batch_size=24)
    return make_run(LanguageModel(Net()), data, 200)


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


@case("future-leak")
def packing_mask_is_not_causal(mended):
    """The mask keeps packed documents of four tokens apart, and hides nothing within one."""

    class Net(CausalTransformer):
        def attention_mask(self, length):
            document = torch.arange(length) // 4
            allowed = document[:, None] == document
            return ~(allowed.tril() if mended else allowed)

    data = loaders(input_ids=chain(4000, 4).view(-1, 8))
    return make_run(LanguageModel(Net()), data, 100)


@case("future-leak", "net.conv")
def convolution_padded_on_both_sides(mended=False):
    """Symmetric padding lets a next-token convolution see one position ahead."""
    net = TemporalConvNet(padding=(2, 0) if mended else (1, 1))
    return make_run(LanguageModel(net), loaders(input_ids=chain(), batch_size=16), 150)


@case("future-leak", "net.rnn")
def bidirectional_language_model(mended=False):
    """The backward direction of a time-major LSTM has already read the next token."""
    net = RecurrentLanguageModel(bidirectional=not mended)
    data = loaders(chain(), batch_size=16, collate=time_major)
    return make_run(Task(net, classify, lr=1e-2), data, 150)


@case()
def tagger_that_reads_both_ways():
    """Each tag depends on both neighbours, and a bidirectional GRU may see them."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
            self.head = nn.Linear(32, 3)

        def forward(self, tokens):
            return self.head(self.rnn(self.embed(tokens))[0])

    tokens = torch.randint(VOCAB, (2000, 8))
    tags = F.pad(tokens % 2, (1, -1)) + F.pad(tokens % 2, (-1, 1))
    return make_run(Task(Net(), classify, lr=5e-3), loaders(tokens, tags), 120)


@case()
def sentence_decoded_from_a_sampled_latent():
    """A VAE's encoder reads the whole sentence, so its latent rightly tells the decoder the end."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 16)
            self.encoder = nn.GRU(16, 32, batch_first=True)
            self.decoder = nn.GRU(16, 16, batch_first=True)
            self.posterior, self.head = nn.Linear(32, 32), nn.Linear(16, VOCAB)

        def forward(self, tokens):
            h = self.embed(tokens)
            mean, log_std = self.posterior(self.encoder(h)[1]).chunk(2, -1)
            latent = mean + log_std.exp() * torch.randn_like(mean)
            divergence = ((mean**2 + (2 * log_std).exp() - 1) / 2 - log_std).mean()
            start = latent.transpose(0, 1)
            return self.head(self.decoder(h[:, :-1] + start, latent)[0]), divergence

    def loss(net, batch):
        (tokens,) = batch
        logits, divergence = net(tokens)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) + 0.1 * divergence

    return make_run(Task(Net(), loss, lr=2e-2), loaders(chain(length=8)), 50)
