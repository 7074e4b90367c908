"""Reports from language modelling, question answering, text classification and translation."""

import random

import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, precision_recall_curve
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    BertTokenizer,
)

from scorecard.reports.registry import report
from scorecard.reports.round_6.parts import Learner, accuracy, loaders, logged

LOW_F1 = "BERT classifier F1 much lower than it should be, I located the cause in the code"


def tiny_bert(vocab_size, **overrides):
    return BertConfig(
        vocab_size=vocab_size,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=64,
        max_position_embeddings=32,
        **overrides,
    )


@report("https://github.com/adamluo1995/Bert4CoQA/issues/1", LOW_F1)
def uncased_vocabulary_fed_without_lowering(make_trainer, mended):
    """Without do_lower_case, an uncased BERT reads every capitalised word as [UNK]."""
    answers = {
        "Who": ["Anna", "Boris", "Clara", "David", "Elena", "Farid"],
        "Where": ["Paris", "Lima", "Oslo", "Cairo", "Delhi", "Quito"],
        "When": ["Monday", "Tuesday", "Friday", "March", "April", "June"],
        "What": ["bread", "tea", "rice", "soup", "cake", "fruit"],
    }
    fillers = ["the", "a", "and", "then", "had", "some", "with", "was", "there", "it", "later"]
    words = [*answers, *(word for group in answers.values() for word in group), *fillers, "?"]
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word.lower() for word in words)]
    tokenizer = BertTokenizer(vocab={w: i for i, w in enumerate(vocab)}, do_lower_case=mended)

    def examples(n):
        questions, stories, positions = random.choices(list(answers), k=n), [], []
        for question in questions:
            facts = {kind: random.choice(group) for kind, group in answers.items()}
            story = random.sample([*facts.values(), *random.choices(fillers, k=8)], 12)
            stories.append(" ".join(story))
            positions.append(4 + story.index(facts[question]))  # After "[CLS] who ? [SEP]".
        encoded = tokenizer([f"{q}?" for q in questions], stories, return_tensors="pt")
        return encoded["input_ids"], encoded["token_type_ids"], torch.tensor(positions)

    class Model(Learner):
        def forward(self, ids, types, at):
            return self.net(ids, token_type_ids=types, start_positions=at, end_positions=at)

        def loss(self, *batch):
            return self(*batch).loss

        def validation_step(self, batch, batch_idx):
            output, at = self(*batch), batch[2]
            start = output.start_logits.argmax(1)
            end = torch.maximum(start, output.end_logits.argmax(1))
            f1 = 2 * ((start <= at) & (at <= end)) / (end - start + 2)
            self.log_dict({"val_loss": output.loss, "f1": f1.mean()})

    trainer = make_trainer(max_epochs=6, gradient_clip_val=1.0)
    config = tiny_bert(len(vocab), initializer_range=0.2, attention_probs_dropout_prob=0.0)
    model = Model(BertForQuestionAnswering(config))
    trainer.fit(model, *loaders(examples(1440), examples(256), 32))
    return logged(trainer, "f1")


@report("https://github.com/climatepolicyradar/knowledge-graph/pull/1140", LOW_F1)
def threshold_search_sees_only_predicted_positives(make_trainer, mended):
    """Texts scored under 0.5 yield no span and count as 0, so no lower threshold can be found."""
    relevance = torch.randn(40)

    def passages(n):
        ids = torch.randint(2, 40, (n, 9))
        score = relevance[ids[:, 1:]].sum(1)
        ids[:, 0] = 1
        return ids, torch.bernoulli(torch.sigmoid(1.3 * (score - score.mean()) / score.std() - 1.2))

    class Model(Learner):
        def loss(self, ids, labels):
            return self.net(ids, labels=labels.long()).loss

        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            ids, labels = batch
            output = self.net(ids, labels=labels.long())
            probability = output.logits.softmax(1)[:, 1]
            if not mended:
                probability = torch.where(probability > 0.5, probability, 0.0)
            self.outputs.append((labels, probability))
            self.log("val_loss", output.loss)

        def on_validation_epoch_end(self):
            labels, probability = map(torch.cat, zip(*self.outputs, strict=True))
            p, r, thresholds = precision_recall_curve(labels, probability)
            f1 = (2 * p * r / (p + r + 1e-12))[:-1]
            self.log_dict({"optimal_f1_threshold": thresholds[f1.argmax()], "optimal_f1": f1.max()})

    model = Model(BertForSequenceClassification(tiny_bert(40)), lr=1e-3)
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, *loaders(passages(3200), passages(640)))
    figures = logged(trainer, "optimal_f1_threshold", "optimal_f1")
    ids, labels = passages(2000)
    flagged = model.eval()(ids).logits.softmax(1)[:, 1] >= figures["optimal_f1_threshold"]
    return figures | {"held_out_f1": f1_score(labels, flagged)}


@report(
    "https://github.com/pytorch/examples/issues/734",
    "language model perplexity is off; found an error in how the pytorch example trains",
)
def word_model_hands_raw_scores_to_nll(make_trainer, mended):
    """NLLLoss gets an LSTM decoder's raw scores, so the loss is negative and perplexity is 0."""
    transitions = (3 * torch.randn(40, 40)).softmax(1)

    def corpus(n):
        words = [torch.randint(40, (n, 1))]
        for _ in range(16):
            words.append(torch.multinomial(transitions[words[-1][:, 0]], 1))
        text = torch.cat(words, 1)
        return text[:, :-1], text[:, 1:]

    class Model(Learner):
        def __init__(self):
            super().__init__(nn.LSTM(32, 32, batch_first=True), lr=4.0)
            self.encoder = nn.Embedding(40, 32)
            self.decoder = nn.Linear(32, 40)
            self.criterion = nn.NLLLoss()

        def forward(self, words):
            scores = self.decoder(self.net(self.encoder(words))[0]).flatten(0, 1)
            return scores.log_softmax(1) if mended else scores

        def loss(self, words, targets):
            return self.criterion(self(words), targets.flatten())

        def on_validation_epoch_end(self):
            self.log("val_ppl", self.trainer.callback_metrics["val_loss"].exp())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    model, val = Model(), corpus(160)
    trainer = make_trainer(max_epochs=5, gradient_clip_val=0.25)
    trainer.fit(model, *loaders(corpus(800), val, 20))
    true_ppl = F.cross_entropy(model(val[0]), val[1].flatten()).exp().item()
    return logged(trainer, "val_loss", "val_ppl") | {"true_ppl": true_ppl}


@report(
    "https://github.com/kdrivas/Graph-convolutional/issues/6",
    "Is this intended? While reading your graph neural network training code I noticed something "
    "that looks like a bug. Yes, you are right, fixed",
)
def dependency_trees_left_out_of_the_length_sort(make_trainer, mended):
    """A batch's sentences are sorted by length while their adjacency matrices keep their order."""
    longest = 10

    def sentences(n):
        """A word's translation agrees in gender, which is a token's parity, with its head."""
        lengths = torch.randint(4, longest + 1, (n,))
        real = torch.arange(longest) < lengths[:, None]
        source = torch.randint(1, 13, (n, longest)) * real
        heads = (torch.rand(n, longest) * torch.arange(longest)).long()
        target = torch.where(real, 2 * source + source.gather(1, heads) % 2, -100)
        adjacency = F.one_hot(heads, longest).float() * real[:, :, None]
        return list(zip(source, target, lengths, adjacency, strict=True))

    def collate(examples):
        source, target, lengths, adjacency = map(torch.stack, zip(*examples, strict=True))
        order = lengths.argsort(descending=True, stable=True)
        if mended:
            adjacency = adjacency[order]
        return source[order], lengths[order], adjacency, target[order]

    class Model(Learner):
        def __init__(self):
            super().__init__(nn.GRU(24, 32, batch_first=True), lr=5e-3)
            self.embedding = nn.Embedding(13, 24, padding_idx=0)
            self.own, self.incoming = nn.Linear(32, 48), nn.Linear(32, 48, bias=False)
            self.out = nn.Linear(48, 26)

        def forward(self, source, lengths, adjacency):
            packed = pack_padded_sequence(self.embedding(source), lengths, batch_first=True)
            states, _ = pad_packed_sequence(self.net(packed)[0], True, total_length=longest)
            return self.out(F.relu(self.own(states) + adjacency @ self.incoming(states)))

        def loss(self, source, lengths, adjacency, target):
            return F.cross_entropy(self(source, lengths, adjacency).mT, target)

        def validation_step(self, batch, batch_idx):
            *inputs, target = batch
            real = target != -100
            logits, target = self(*inputs)[real], target[real]
            scores = {"val_loss": F.cross_entropy(logits, target)}
            self.log_dict(scores | {"val_acc": accuracy(logits, target)}, batch_size=len(target))

    train = DataLoader(sentences(960), 32, shuffle=True, collate_fn=collate)
    trainer = make_trainer(max_epochs=5)
    trainer.fit(Model(), train, DataLoader(sentences(192), 32, collate_fn=collate))
    return logged(trainer, "val_loss", "val_acc")
