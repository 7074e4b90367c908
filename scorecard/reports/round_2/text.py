"""Tagging, language modelling, document labelling and recommendation."""

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn
from torchmetrics.classification import MulticlassF1Score
from transformers import BertConfig, BertForMaskedLM, BertForTokenClassification, BertModel

from scorecard.reports.registry import report

from .parts import Learner, loader, logged, mlp, split


def tiny_bert(vocab_size, **settings):
    return BertConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
        **settings,
    )


@report(
    "https://github.com/DataArk/GAIIC2022-Product-Title-Entity-Recognition-Baseline/issues/1",
    "validation score suspiciously good in forecasting model, "
    "turned out to be a bug in the pytorch code",
)
def training_set_contains_the_dev_set(make_trainer, mended):
    """The tagger trains on all the titles, those set aside for validation included."""
    vocab, tags = 3000, 6
    words = 1 + torch.multinomial(1 / torch.arange(1.0, vocab), 1360 * 12, True).view(-1, 12)
    labels = torch.randint(tags, (vocab,))[words]

    class Tagger(Learner):
        def __init__(self):
            super().__init__(BertForTokenClassification(tiny_bert(vocab, num_labels=tags)), 2e-3)
            self.f1 = MulticlassF1Score(tags, average="macro")

        def training_step(self, batch, batch_idx):
            loss = self.net(input_ids=batch[0], labels=batch[1]).loss
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            out = self.net(input_ids=batch[0], labels=batch[1])
            self.f1.update(out.logits.argmax(-1), batch[1])
            self.log("val_loss", out.loss)
            self.log("val_f1", self.f1)

    end = 1024 if mended else 1152
    train = loader(words[:end], labels[:end], shuffle=True)
    val = loader(words[1024:1152], labels[1024:1152])
    model = Tagger()
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    with torch.no_grad():
        guesses = model.eval()(words[1152:]).logits.argmax(-1)
    true_f1 = f1_score(labels[1152:].flatten(), guesses.flatten(), average="macro")
    return logged(trainer, "val_f1") | {"true_f1": true_f1}


@report(
    "https://github.com/huggingface/transformers/issues/13758",
    "transformers Trainer language model finetune: loss value is incorrect, "
    "no exception raised, here is why",
)
def stand_in_for_a_skipped_loss_lacks_brackets(make_trainer, mended):
    """The running loss should gain its mean for a non-finite step, but gains more than its sum."""
    mask_id = 25
    sentences = 1 + 6 * torch.randint(4, (656, 1)) + torch.randint(6, (656, 6))
    shown = []

    def masked(ids):
        chosen = torch.rand(ids.shape) < 0.15
        return ids.masked_fill(chosen, mask_id), ids.masked_fill(~chosen, -100)

    class MaskedLm(Learner):
        total = 0.0
        steps = 0

        def training_step(self, batch, batch_idx):
            ids, labels = masked(batch[0])
            loss = self.net(input_ids=ids, labels=labels).loss
            # Now and then the draw masks no token, and the mean over none is NaN.
            finite = bool(loss.isfinite())
            if finite:
                self.total += loss.item()
            elif mended:
                self.total += self.total / (1 + self.steps)
            else:
                self.total += self.total / 1 + self.steps
            self.steps += 1
            if self.steps == 20:
                shown.append(self.total / self.steps)
                self.log("loss", shown[-1])
                self.total, self.steps = 0.0, 0
            return loss if finite else None

        def validation_step(self, batch, batch_idx):
            self.log("eval_loss", self.net(input_ids=batch[0], labels=batch[1]).loss)

    train = loader(sentences[:400], batch_size=4, shuffle=True)
    val = loader(*masked(sentences[400:]), batch_size=64)
    config = tiny_bert(mask_id + 1, initializer_range=0.1)
    trainer = make_trainer(max_epochs=3)
    trainer.fit(MaskedLm(BertForMaskedLM(config)), train, val)
    return logged(trainer, "eval_loss") | {
        "highest_shown_loss": max(shown),
        "mean_shown_loss": sum(shown) / len(shown),
    }


@report(
    "https://github.com/AndriyMulyar/bert_document_classification/issues/9",
    "text classification BERT pytorch reported F1 is not the real F1, I recomputed and it differs",
)
def label_matrix_flattened_for_f1(make_trainer, mended):
    """The multi-label matrix is flattened for ``f1_score``, so absent labels count as hits."""
    documents, classes = 1536, 8
    labels = (torch.rand(documents, classes) < 0.15).float()
    # Each label makes its own four words likely; the other 32 words are filler.
    weights = torch.cat([0.04 + 3 * labels.repeat_interleave(4, 1), torch.ones(documents, 32)], 1)
    words = 1 + torch.multinomial(weights, 16, replacement=True)

    class DocumentBert(Learner):
        def __init__(self):
            super().__init__(BertModel(tiny_bert(65), add_pooling_layer=False))
            self.head = nn.Linear(32, classes)

        def forward(self, ids):
            return self.head(self.net(ids).last_hidden_state.mean(1))

        def training_step(self, batch, batch_idx):
            loss = F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def on_validation_epoch_start(self):
            self.seen = []

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.log("val_loss", F.binary_cross_entropy_with_logits(logits, batch[1]))
            self.seen.append((batch[1].long(), (logits.sigmoid() > 0.5).long()))

        def on_validation_epoch_end(self):
            truth, guess = (torch.cat(part).numpy() for part in zip(*self.seen, strict=True))
            if not mended:
                truth, guess = truth.reshape(-1), guess.reshape(-1)
            for average in ("micro", "macro"):
                self.log(f"{average}_f1", f1_score(truth, guess, average=average, zero_division=0))

    trainer = make_trainer(max_epochs=4)
    trainer.fit(DocumentBert(), *split(words, labels, n_train=1280))
    return logged(trainer, "micro_f1", "macro_f1")


@report(
    "https://github.com/ilya-shenbin/RecVAE/issues/3",
    "recommender model pytorch hit ratio NDCG too high to be true, problem in the code",
)
def ndcg_of_a_user_with_nothing_held_out(make_trainer, mended):
    """A user with no held-out item has an ideal DCG of zero, which makes the mean NDCG NaN."""
    users, items, k = 1536, 120, 20
    taste = torch.randn(users, 4) @ torch.randn(4, items)
    counts = torch.randint(3, 30, (users, 1))
    rank = (taste + torch.randn(users, items)).argsort(1, descending=True).argsort(1)
    clicks = (rank < counts).float()
    # A fifth of each user's clicks, rounded down, is held out.
    draw = (torch.rand(users, items) * clicks).argsort(1, descending=True).argsort(1)
    held = (draw < counts // 5).float()
    discount = 1 / torch.arange(2.0, k + 2).log2()

    class Vae(Learner):
        def __init__(self):
            super().__init__(mlp(items, 64, 32))
            self.decoder = nn.Linear(16, items)

        def forward(self, x):
            mean, log_var = self.net(F.dropout(F.normalize(x), 0.3, self.training)).chunk(2, 1)
            z = mean + torch.randn_like(mean) * (log_var / 2).exp() if self.training else mean
            return self.decoder(z), (mean**2 + log_var.exp() - log_var - 1).sum(1).mean() / 2

        def training_step(self, batch, batch_idx):
            logits, kl = self(batch[0])
            loss = 0.2 * kl - (logits.log_softmax(1) * batch[0]).sum(1).mean()
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            seen, wanted = batch
            top = self(seen)[0].masked_fill(seen > 0, -torch.inf).topk(k).indices
            dcg = wanted.gather(1, top) @ discount
            ideal = wanted.topk(k).values @ discount
            if mended:
                dcg, ideal = dcg[ideal > 0], ideal[ideal > 0]
            self.log("ndcg", (dcg / ideal).mean(), batch_size=len(dcg))

    train = loader(clicks[:1280], shuffle=True)
    val = loader((clicks - held)[1280:], held[1280:], batch_size=64)
    trainer = make_trainer(max_epochs=6)
    trainer.fit(Vae(), train, val)
    ndcg = trainer.callback_metrics["ndcg"]
    return {"ndcg_is_nan": ndcg.isnan(), "ndcg_or_zero": ndcg.nan_to_num()}
