"""Language models, sequence labelling and reinforcement learning on tokens."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, TensorDataset

from scorecard.reports.registry import report
from scorecard.reports.round_5.parts import (
    AdamModule,
    TokenEncoder,
    accuracy,
    attention_block,
    frozen,
    loaders,
    mlp,
    pretrain,
)


@report(
    "https://github.com/dair-iitd/openie6/issues/25",
    "possible bug in the loss computation? pytorch code runs fine but this line looks wrong",
)
def constraint_penalty_replaces_labelling_loss(make_trainer, mended):
    """Once constraints are on, their penalty replaces the cross-entropy instead of joining it."""
    # A sentence has two clauses of five words: subject, verb and object among two fillers.
    places = torch.rand(1024, 2, 5).argsort(2)[..., :3].sort(2).values
    roles = torch.zeros(1024, 2, 5, dtype=torch.long)
    roles.scatter_(2, places, torch.tensor([1, 2, 3]).expand_as(places))
    grid = (torch.eye(2, dtype=torch.long)[None, :, :, None] * roles[:, None]).flatten(2)
    word_class = torch.tensor([0, 1, 2, 1])[roles.flatten(1)]
    words = 6 * word_class + torch.randint(6, word_class.shape)
    train, val = loaders(words, word_class, grid, train_size=768)

    class GridLabeller(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.encoder = TokenEncoder(18, 10)
            self.labeller = nn.Linear(32, 2 * 4)
            self.anchor = None

        def start_constraints(self):
            self.lr = 2e-3
            self.anchor = [p.detach().clone() for p in self.parameters()]

        def forward(self, words):
            return self.labeller(self.encoder(words)).unflatten(2, (2, 4)).transpose(1, 2)

        def constraint_loss(self, scores, word_class):
            relation = scores[..., 2] * (word_class == 2)[:, None]
            uncovered_verbs = (1 - relation.sum(1)).abs()[word_class == 2].sum()
            shared_relations = F.relu(relation.sum(2) - 1).sum()
            uncovered_words = (1 - scores[..., 1:].amax((1, 3)))[word_class > 0].sum()
            return (uncovered_verbs + shared_relations + uncovered_words) / len(scores)

        def training_step(self, batch):
            words, word_class, grid = batch
            logits = self(words)
            loss = sum(F.cross_entropy(logits[:, row].mT, grid[:, row]) for row in range(2))
            if self.anchor is not None:
                penalty = 0.1 * self.constraint_loss(logits.softmax(-1), word_class)
                loss = loss + penalty if mended else penalty
                pairs = zip(self.parameters(), self.anchor, strict=True)
                loss = loss + 0.002 * sum((now - start).norm() for now, start in pairs)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            words, _, grid = batch
            found = self(words).argmax(-1)
            hits = ((found == grid) & (grid > 0)).sum()
            self.log("eval_f1", 2 * hits / ((found > 0).sum() + (grid > 0).sum()))

    model = GridLabeller()
    warm_up = make_trainer(max_epochs=3)
    warm_up.fit(model, train, val)
    model.start_constraints()
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    return {
        "f1_after_warm_up": warm_up.callback_metrics["eval_f1"],
        "f1_after_constraints": trainer.callback_metrics["eval_f1"],
    }


@report(
    "https://github.com/mingkaid/rl-prompt/issues/42",
    "bug in the evaluate function makes test score differ from the true value, torch classifier",
)
def prompt_score_of_final_batch_only(make_trainer, mended):
    """Evaluation collects every batch's scores and then averages only the last batch's."""
    sentences, direction = torch.randn(1000, 8), torch.randn(8)
    labels = (sentences @ direction + torch.randn(1000) > 0).long()
    train, val = loaders(sentences, labels, train_size=800, batch_size=16, val_batch_size=16)

    class PromptSearch(AdamModule):
        lr = 1e-2

        def __init__(self):
            super().__init__()
            # The frozen task model reads a sentence along the sum of the prompt's embeddings.
            self.task_model = frozen(nn.Embedding(30, 8))
            self.slots = nn.Embedding(3, 16)
            self.policy = mlp(16, 32, 30)

        def reward(self, prompts, sentences, labels):
            margin = self.task_model(prompts).sum(1) @ sentences.T / 2
            return (margin * (2 * labels - 1)).tanh()

        def training_step(self, batch):
            policy = Categorical(logits=self.policy(self.slots.weight))
            prompts = policy.sample((32,))
            rewards = self.reward(prompts, *batch).mean(1)
            advantage = rewards - rewards.mean()
            loss = -(advantage * policy.log_prob(prompts).sum(1)).mean()
            loss = loss - 0.03 * policy.entropy().sum()
            self.log_dict({"loss": loss, "reward": rewards.mean()})
            return loss

        def on_validation_epoch_start(self):
            self.scores = []

        def validation_step(self, batch):
            prompt = self.policy(self.slots.weight).argmax(1)
            self.score = self.reward(prompt[None], *batch)[0]
            self.scores.append(self.score)

        def on_validation_epoch_end(self):
            self.log("score", (torch.cat(self.scores) if mended else self.score).mean())

    model = PromptSearch()
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    return {
        "shown_score": trainer.callback_metrics["score"],
        "true_score": torch.cat(model.scores).mean(),
    }


@report(
    "https://github.com/NVIDIA-NeMo/Speech/pull/437",
    "BERT NER or text classification code has a hidden bug, F1 went up after I changed one line",
)
def pretraining_loader_always_yields_one_row(make_trainer, mended):
    """The loader of preprocessed masked text yields batches of one, whatever size is configured."""
    # Each sentence draws its words from one of eight topics. Token 32 is the mask.
    words = 4 * torch.randint(8, (5056, 1)) + torch.randint(4, (5056, 12))
    masked = torch.zeros_like(words, dtype=torch.bool)
    masked.scatter_(1, torch.rand(words.shape).argsort(1)[:, :2], True)
    inputs, targets = words.masked_fill(masked, 32), words.masked_fill(~masked, -100)

    class MaskedLM(AdamModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters({"batch_size": batch_size})
            self.encoder = TokenEncoder(33, 12)
            self.head = nn.Linear(32, 32)

        def train_dataloader(self):
            shard = TensorDataset(inputs[:4800], targets[:4800])
            return DataLoader(shard, self.hparams.batch_size if mended else 1, shuffle=True)

        def val_dataloader(self):
            return DataLoader(TensorDataset(inputs[4800:], targets[4800:]), 128)

        def mlm_loss(self, batch):
            return F.cross_entropy(self.head(self.encoder(batch[0])).mT, batch[1])

        def training_step(self, batch):
            loss = self.mlm_loss(batch)
            self.log("train_mlm_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_mlm_loss", self.mlm_loss(batch))

    trainer = make_trainer(max_steps=150, val_check_interval=30)
    trainer.fit(MaskedLM(batch_size=32))
    return {"val_mlm_loss": trainer.callback_metrics["val_mlm_loss"]}


@report(
    "https://github.com/lengyueit/gpt-mini/issues/2",
    "Bug in GPT pretraining code? it works anyway but I don't think this does what you intended",
)
def every_decoder_block_reads_the_embeddings(make_trainer, mended):
    """The loop over decoder blocks never feeds its output back, so only the last block counts."""
    transitions = (3 * torch.randn(12, 12, 12)).softmax(-1)
    tokens = torch.randint(12, (2816, 13))
    for place in range(2, 13):
        odds = transitions[tokens[:, place - 2], tokens[:, place - 1]]
        tokens[:, place] = torch.multinomial(odds, 1)[:, 0]
    train, val = loaders(tokens[:, :-1], tokens[:, 1:], train_size=2560)

    class GPT(AdamModule):
        lr = 6e-3

        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(12, 32)
            self.positions = nn.Parameter(torch.randn(12, 32))
            self.blocks = nn.ModuleList(attention_block(32) for _ in range(3))
            self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 12))
            self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(12))

        def forward(self, tokens):
            out = embedded = self.tokens(tokens) + self.positions
            for block in self.blocks:
                out = block(out if mended else embedded, self.causal, is_causal=True)
            return self.head(out)

        def training_step(self, batch):
            loss = F.cross_entropy(self(batch[0]).mT, batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", F.cross_entropy(self(batch[0]).mT, batch[1]))

    trainer = make_trainer(max_epochs=3)
    trainer.fit(GPT(), train, val)
    return {"val_loss": trainer.callback_metrics["val_loss"]}


@report(
    "https://github.com/agentscope-ai/Trinity-RFT/pull/566",
    "potential error in DPO / reward model trainer, the values it computes appear incorrect",
)
def prompt_and_reward_parser_disagree_on_format(make_trainer, mended):
    """The prompt asks for a plain answer line, while the reward only accepts a boxed answer."""
    # A prompt is an instruction and three numbers. A reply is a format marker and their maximum.
    plain, boxed, ask_plain, ask_boxed = range(10, 14)

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(14, 16)
            self.rnn = nn.GRU(16, 32, batch_first=True)
            self.head = nn.Linear(32, 14)

        def forward(self, tokens):
            return self.head(self.rnn(self.embed(tokens))[0])

        @torch.no_grad()
        def generate(self, tokens):
            for _ in range(2):
                following = Categorical(logits=self(tokens)[:, -1]).sample()
                tokens = torch.cat([tokens, following[:, None]], 1)
            return tokens

    # The starting policy follows the format instruction nine times in ten.
    numbers, style = torch.randint(10, (2000, 3)), torch.randint(2, (2000, 1))
    marker = plain + (style ^ (torch.rand(2000, 1) < 0.1))
    demos = torch.cat([ask_plain + style, numbers, marker, numbers.amax(1, keepdim=True)], 1)
    policy = Policy()

    def imitation(rows):
        return F.cross_entropy(policy(demos[rows, :-1])[:, -2:].mT, demos[rows, -2:])

    pretrain(policy, imitation, 2000, 50, lr=1e-2)
    questions = torch.cartesian_prod(*[torch.arange(10)] * 3)[torch.randperm(1000)]
    prompts = F.pad(questions, (1, 0), value=ask_boxed if mended else ask_plain)
    train, val = loaders(prompts, questions.amax(1), train_size=800, batch_size=16)

    def parsed_as_correct(replies, answers):
        return ((replies[:, -2] == boxed) & (replies[:, -1] == answers)).float()

    class GroupPolicyGradient(AdamModule):
        lr = 2e-3

        def __init__(self):
            super().__init__()
            self.policy = policy

        def training_step(self, batch):
            prompts, answers = (column.repeat_interleave(8, 0) for column in batch)
            replies = self.policy.generate(prompts)
            reward = 2 * parsed_as_correct(replies, answers).view(-1, 8) - 1
            advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-6)
            choices = Categorical(logits=self.policy(replies[:, :-1])[:, -2:])
            loss = -(advantage.view(-1, 1) * choices.log_prob(replies[:, -2:])).mean()
            self.log_dict({"pg_loss": loss, "reward": reward.mean()})
            return loss

        def validation_step(self, batch):
            replies = self.policy.generate(batch[0])
            self.log("eval_accuracy", parsed_as_correct(replies, batch[1]).mean())

    first = policy.generate(prompts[800:])
    answers = questions[800:].amax(1)
    trainer = make_trainer(max_epochs=3)
    trainer.fit(GroupPolicyGradient(), train, val)
    with torch.no_grad():
        obeyed = accuracy(policy(prompts[800:])[:, -1], boxed if mended else plain)
    return {
        "scored_correct_at_start": parsed_as_correct(first, answers).mean(),
        "truly_correct_at_start": (first[:, -1] == answers).float().mean(),
        "eval_accuracy": trainer.callback_metrics["eval_accuracy"],
        "format_obeyed": obeyed,
    }
