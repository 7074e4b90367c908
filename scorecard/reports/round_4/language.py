"""Language models, text classification and recommendation."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from scorecard.reports.registry import report
from scorecard.reports.round_4.parts import WithAdam, loader, loaders, logged, markov_text, mlp

PERPLEXITY_QUERY = "language model pretraining perplexity is off, we found a subtle bug in the code"
VOCAB = 40
BOS = VOCAB


def with_start(tokens):
    return F.pad(tokens, (1, 0), value=BOS)


class TinyGPT(WithAdam):
    def __init__(self):
        super().__init__()
        config = GPT2Config(
            vocab_size=VOCAB + 1,
            n_positions=32,
            n_embd=32,
            n_layer=1,
            n_head=2,
            bos_token_id=BOS,
            eos_token_id=BOS,
            use_cache=False,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
        )
        self.lm = GPT2LMHeadModel(config)

    def token_losses(self, ids, attention_mask=None):
        logits = self.lm(ids, attention_mask=attention_mask).logits
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")

    def training_step(self, batch, batch_idx):
        loss = self.token_losses(with_start(batch[0])).mean()
        self.log("train_loss", loss)
        return loss


@report("https://github.com/n-waves/multifit/issues/22", PERPLEXITY_QUERY)
def final_perplexity_read_from_training_text(make_trainer, mended):
    """The test loss and perplexity are computed on the training text."""

    class LanguageModel(WithAdam):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, 24)
            self.lstm = nn.LSTM(24, 48, batch_first=True)
            self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(48, VOCAB))

        def loss(self, tokens):
            logits = self.head(self.lstm(self.embed(tokens[:, :-1]))[0])
            return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch[0])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("valid_loss", self.loss(batch[0]))

        def test_step(self, batch, batch_idx):
            self.log("test_logloss", self.loss(batch[0]))

    trn, val, tst = markov_text(960, 20, VOCAB).split([448, 256, 256])
    model, trainer = LanguageModel(), make_trainer(max_epochs=8)
    trainer.fit(model, loader(trn, batch_size=32, shuffle=True), loader(val))
    shown = trainer.test(model, loader(tst if mended else trn), verbose=False)[0]["test_logloss"]
    true_loss = model.eval().loss(tst).item()
    return {"shown_perplexity": math.exp(shown), "true_perplexity": math.exp(true_loss)}


@report("https://github.com/huggingface/datasets/pull/4258", PERPLEXITY_QUERY)
def start_token_masked_in_perplexity(make_trainer, mended):
    """The perplexity code prepends a start token, and gives it a 0 in the attention mask."""

    class Model(TinyGPT):
        def validation_step(self, batch, batch_idx):
            (tokens,) = batch
            mask = F.pad(torch.ones_like(tokens), (1, 0), value=1 if mended else 0)
            losses = self.token_losses(with_start(tokens), mask) * mask[:, 1:]
            self.log("mean_perplexity", (losses.sum(1) / mask[:, 1:].sum(1)).exp().mean())

    text = markov_text(1920, 10, VOCAB)
    model, trainer = Model(), make_trainer(max_epochs=4)
    trainer.fit(model, *loaders(text, train_size=1600, batch_size=32))
    true = model.eval().token_losses(with_start(text[1600:])).mean(1).exp().mean().detach()
    return {**logged(trainer, "mean_perplexity"), "true_perplexity": true}


@report("https://github.com/facebookresearch/lingua/issues/46", PERPLEXITY_QUERY)
def cut_documents_divided_by_full_length(make_trainer, mended):
    """Long documents are scored on their last tokens only, but count with their full length."""
    window = 24

    class Model(TinyGPT):
        def on_validation_epoch_start(self):
            self.total, self.count = 0.0, 0

        def validation_step(self, batch, batch_idx):
            documents, lengths = batch
            kept = [row[:n][-window:] for row, n in zip(documents, lengths, strict=True)]
            ids = with_start(nn.utils.rnn.pad_sequence(kept, batch_first=True))
            mask = torch.arange(ids.shape[1]) <= lengths.clamp(max=window)[:, None]
            self.total += (self.token_losses(ids, mask.long()) * mask[:, 1:]).sum().item()
            self.count += (mask[:, 1:] if mended else lengths).sum().item()

        def on_validation_epoch_end(self):
            self.log("word_perplexity", math.exp(self.total / self.count))

    text, lengths = markov_text(1408, 48, VOCAB), torch.randint(10, 41, (128,))
    train = loader(text[:1280].reshape(-1, window), batch_size=32, shuffle=True)
    trainer = make_trainer(max_epochs=2, val_check_interval=0.5)
    trainer.fit(Model(), train, loader(text[1280:], lengths, batch_size=32))
    return logged(trainer, "word_perplexity", "train_loss")


@report(
    "https://github.com/rasbt/machine-learning-book/pull/137",
    "text sentiment classifier pytorch tutorial contains an error that lowers accuracy without "
    "crashing",
)
def numeric_labels_compared_with_a_word(make_trainer, mended):
    """The labels are now 1 and 2 but are still compared with "pos", so every target is 0."""
    liked = torch.randint(2, (1600,))
    telling = torch.randint(10, (1600, 16)) + 10 * liked[:, None]
    reviews = torch.where(torch.rand(1600, 16) < 0.25, telling, torch.randint(80, (1600, 16)))
    positive = 2 if mended else "pos"
    targets = torch.tensor([float(label == positive) for label in (liked + 1).tolist()])

    class Sentiment(WithAdam):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(80, 20)
            self.lstm = nn.LSTM(20, 32, batch_first=True)
            self.head = nn.Sequential(mlp(32, 32, 1), nn.Sigmoid())

        def forward(self, tokens):
            _, (hidden, _) = self.lstm(self.embed(tokens))
            return self.head(hidden[-1])[:, 0]

        def step(self, batch, stage):
            tokens, target = batch
            chance = self(tokens)
            loss = F.binary_cross_entropy(chance, target)
            right = (chance >= 0.5).float() == target
            self.log_dict({f"{stage}_loss": loss, f"{stage}_accuracy": right.float().mean()})
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val")

    model, trainer = Sentiment(), make_trainer(max_epochs=5)
    trainer.fit(model, *loaders(reviews, targets, train_size=1280, batch_size=32))
    true = ((model(reviews[1280:]) >= 0.5) == liked[1280:]).float().mean()
    return {**logged(trainer, "val_accuracy"), "true_accuracy": true}


@report(
    "https://github.com/datawhalechina/torch-rechub/pull/45",
    "sequential recommender pytorch NDCG hit rate not trustworthy, flaw noticed while reading "
    "the source",
)
def ideal_gain_fills_every_rank(make_trainer, mended):
    """NDCG's ideal gain counts a hit at all ten ranks, however few items the user has to find."""
    taste = 1.5 * torch.randn(2400, 4) @ torch.randn(4, 100)
    chosen = torch.multinomial(taste.softmax(1), 8)
    chosen = chosen.gather(1, torch.rand(2400, 8).argsort(1))
    history, future = chosen[:, :6], chosen[:, 6:]

    class TwoTower(WithAdam):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            self.user = nn.Sequential(nn.EmbeddingBag(100, 16), mlp(16, 32, 16))
            self.items = nn.Linear(16, 100)

        def forward(self, seen):
            return self.items(self.user(seen))

        def training_step(self, batch, batch_idx):
            seen, wanted = batch
            loss = -self(seen).log_softmax(1).gather(1, wanted).mean()
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            seen, wanted = batch
            ranked = self(seen).scatter(1, seen, -torch.inf).topk(10).indices
            hits = (ranked[..., None] == wanted[:, None]).any(-1).float()
            discount = 1 / torch.arange(2, 12).log2()
            ideal = discount[: wanted.shape[1]].sum() if mended else discount.sum()
            self.log("NDCG@10", (hits @ discount / ideal).mean())
            self.log("Recall@10", hits.sum(1).mean() / wanted.shape[1])

    trainer = make_trainer(max_epochs=6)
    trainer.fit(TwoTower(), *loaders(history, future, train_size=2048))
    return logged(trainer, "NDCG@10", "Recall@10")
