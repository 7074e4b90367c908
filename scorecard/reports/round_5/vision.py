"""Image classification, distillation, self-supervision and motion estimation."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scorecard.reports.registry import report
from scorecard.reports.round_5.parts import (
    AdamModule,
    accuracy,
    attention_block,
    digits,
    frozen,
    loaders,
    mlp,
    pretrain,
)


@report(
    "https://github.com/xuyxu/Soft-Decision-Tree/issues/6",
    "I think there is a mistake in train.py, the reported accuracy is not right",
)
def batch_hits_over_training_set_size(make_trainer, mended):
    """Training accuracy divides one batch's correct predictions by the size of the whole set."""
    train, val = loaders(*digits(), train_size=1408, batch_size=64)

    class SoftTree(AdamModule):
        lr = 3e-2
        depth = 5

        def __init__(self):
            super().__init__()
            self.inner_nodes = nn.Linear(64, 2**self.depth - 1)
            self.leaf_nodes = nn.Linear(2**self.depth, 10, bias=False)

        def forward(self, images):
            turns = self.inner_nodes(images).sigmoid()
            reach = images.new_ones(len(images), 1)
            for left in turns.split([2**level for level in range(self.depth)], 1):
                reach = torch.stack([reach * left, reach * (1 - left)], 2).flatten(1)
            return self.leaf_nodes(reach)

        def training_step(self, batch):
            images, labels = batch
            logits = self(images)
            loss = F.cross_entropy(logits, labels)
            correct = (logits.argmax(1) == labels).sum()
            total = len(images) if mended else len(train.dataset)
            self.log_dict({"train_loss": loss, "train_acc": correct / total})
            return loss

        def validation_step(self, batch):
            self.log("val_acc", accuracy(self(batch[0]), batch[1]))

    trainer = make_trainer(max_epochs=10)
    trainer.fit(SoftTree(), train, val)
    return {name: trainer.callback_metrics[name] for name in ("train_acc", "val_acc")}


@report(
    "https://github.com/ucbdrive/skipnet/issues/1",
    "typo in model forward? wrong variable seems to be used, network still trains, interestingly",
)
def misspelt_gate_probability_stays_stale(make_trainer, mended):
    """Later gates store their probability under a misspelt name, so the first one is repeated."""
    images, labels = digits()
    train, val = loaders(images, labels, train_size=1408)

    class RecurrentGate(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(48, 10)
            self.decide = nn.Linear(10, 1)

        def forward(self, features, state):
            state = self.cell(features, state)
            probability = self.decide(state[0]).sigmoid()
            mask = (probability > 0.5).float() + probability - probability.detach()
            return mask, probability, state

    class SkippingNet(AdamModule):
        def __init__(self):
            super().__init__()
            self.stem = mlp(64, 48, 48)
            self.blocks = nn.ModuleList(mlp(48, 48, 48) for _ in range(3))
            self.control = RecurrentGate()
            nn.init.constant_(self.control.decide.bias, 0.2)
            self.head = nn.Linear(48, 10)

        def forward(self, images):
            features = self.stem(images)
            masks, gate_probs = [], []
            mask, gate_prob, state = self.control(features, None)
            for index, block in enumerate(self.blocks):
                if index and mended:
                    mask, gate_prob, state = self.control(features, state)
                elif index:
                    mask, _gate_porb, state = self.control(features, state)
                masks.append(mask)
                gate_probs.append(gate_prob)
                features = features + mask * block(features)
            return self.head(features), torch.cat(masks, 1), torch.cat(gate_probs, 1)

        def training_step(self, batch):
            logits, masks, _ = self(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.log_dict({"train_loss": loss, "skip_ratio": 1 - masks.mean()})
            return loss

        def validation_step(self, batch):
            logits, _, gate_probs = self(batch[0])
            self.log("val_prec1", accuracy(logits, batch[1]))
            self.log_dict({f"gate_prob_{i}": p for i, p in enumerate(gate_probs.mean(0))})

    model = SkippingNet()
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    computed = []
    hook = model.control.register_forward_hook(lambda _, __, output: computed.append(output[1]))
    with torch.no_grad():
        returned = model(images[1408:])[2]
    hook.remove()
    return {
        "gate_prob_error": (returned - torch.cat(computed, 1)).abs().mean(),
        "val_prec1": trainer.callback_metrics["val_prec1"],
    }


@report(
    "https://github.com/Project-MONAI/tutorials/issues/552",
    "Potential bug in main.py of the self-supervised pytorch implementation, "
    "does this affect the paper's numbers?",
)
def validation_total_over_training_step_count(make_trainer, mended):
    """The summed validation loss is divided by the number of training batches in the epoch."""
    images = digits()[0][:1024]

    def corrupt(clean):
        return clean * (torch.rand_like(clean) > 0.2)

    train, val = loaders(corrupt(images), images, train_size=768, val_batch_size=32)

    class PatchAutoencoder(AdamModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(16, 32)
            self.positions = nn.Parameter(0.1 * torch.randn(4, 32))
            self.block = attention_block(32)
            self.decode = nn.Linear(32, 16)
            self.step = 0

        def forward(self, images):
            hidden = self.block(self.embed(images.view(-1, 4, 16)) + self.positions)
            return self.decode(hidden).flatten(1)

        def on_train_epoch_start(self):
            self.step = 0

        def training_step(self, batch):
            self.step += 1
            view, clean = batch
            first, second = self(view), self(corrupt(clean))
            similarity = F.normalize(first) @ F.normalize(second).T / 0.05
            contrast = F.cross_entropy(similarity, torch.arange(len(clean)))
            reconstruction = F.l1_loss(first, clean)
            loss = reconstruction + 0.05 * contrast
            self.log_dict({"train_loss": loss, "recon_loss": reconstruction, "cl_loss": contrast})
            return loss

        def on_validation_epoch_start(self):
            self.total_val_loss, self.val_step = 0.0, 0

        def validation_step(self, batch):
            self.val_step += 1
            self.total_val_loss += F.l1_loss(self(batch[0]), batch[1]).item()

        def on_validation_epoch_end(self):
            self.log("val_loss", self.total_val_loss / (self.val_step if mended else self.step))

    model = PatchAutoencoder()
    trainer = make_trainer(max_epochs=7, num_sanity_val_steps=0)
    trainer.fit(model, train, val)
    return {
        "shown_val_loss": trainer.callback_metrics["val_loss"],
        "true_val_loss": model.total_val_loss / model.val_step,
    }


@report(
    "https://github.com/ImFusionGmbH/DualTrack/issues/4",
    "Shouldn't this be different? I may be missing something but the validation loop in "
    "train.py seems incorrect (torch)",
)
def validation_criterion_gets_the_inputs(make_trainer, mended):
    """Validation compares the inputs with the targets and never calls the tracking model."""
    motion = F.avg_pool1d(torch.randn(1024, 6, 15), 4, 1).transpose(1, 2) * 2
    features = motion @ torch.linalg.qr(torch.randn(6, 6)).Q + 0.2 * torch.randn_like(motion)
    train, val = loaders(features, motion, train_size=768)

    class Tracker(AdamModule):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.temporal = nn.Conv1d(6, 32, 3, padding=1)
            self.head = nn.Linear(32, 6)
            self.criterion = nn.MSELoss()

        def forward(self, features):
            return self.head(F.gelu(self.temporal(features.mT)).mT)

        def training_step(self, batch):
            loss = self.criterion(self(batch[0]), batch[1])
            self.log("loss/train", loss)
            return loss

        def validation_step(self, batch):
            inputs, targets = batch
            self.log("loss/val", self.criterion(self(inputs) if mended else inputs, targets))

    model = Tracker()
    trainer = make_trainer(max_epochs=7)
    trainer.fit(model, train, val)
    return {
        "shown_val_loss": trainer.callback_metrics["loss/val"],
        "true_val_loss": F.mse_loss(model(features[768:]), motion[768:]).detach(),
    }


@report(
    "https://github.com/yfzhang114/AdaNPC/issues/9",
    "few-shot or domain adaptation torch code, is line in the train function a mistake? "
    "yes it is, sorry",
)
def accuracy_appended_to_entropy_list(make_trainer, mended):
    """The list of entropies on the test domains is filled with their accuracies."""
    images, labels = digits()
    train, val = loaders(images[:1400], labels[:1400], train_size=1152)
    held_out = images[1400:]
    shifted = [0.6 * held_out - 0.2, held_out + 0.5 * torch.randn_like(held_out)]
    domains = [DataLoader(TensorDataset(domain, labels[1400:]), 128) for domain in shifted]

    class DomainClassifier(AdamModule):
        def __init__(self):
            super().__init__()
            self.network = mlp(64, 64, 10)

        def training_step(self, batch):
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_acc", accuracy(self.network(batch[0]), batch[1]))

        def on_test_epoch_start(self):
            self.outputs = [[] for _ in domains]

        def test_step(self, batch, batch_idx, dataloader_idx):
            self.outputs[dataloader_idx].append((self.network(batch[0]), batch[1]))

        def on_test_epoch_end(self):
            ent_on_test = []
            for index, outputs in enumerate(self.outputs):
                logits, targets = (torch.cat(column) for column in zip(*outputs, strict=True))
                acc = accuracy(logits, targets)
                ent = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
                self.log_dict({f"env{index}_acc": acc, f"env{index}_ent": ent})
                ent_on_test.append(ent if mended else acc)
            self.log("ent_on_test", torch.stack(ent_on_test).mean())

    model = DomainClassifier()
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, train, val)
    shown = trainer.test(model, domains, verbose=False)[0]
    return {
        "shown_entropy": shown["ent_on_test"],
        "true_entropy": (shown["env0_ent"] + shown["env1_ent"]) / 2,
    }


@report(
    "https://github.com/labmlai/annotated_deep_learning_paper_implementations/issues/66",
    "one code mistake in the knowledge distillation or continual learning trainer, pytorch, "
    "results still come out but are off",
)
def teacher_logits_on_both_sides_of_kl(make_trainer, mended):
    """The student's softened probabilities are taken from the teacher's logits."""
    images, labels = digits()
    train, val = loaders(images, labels, train_size=1408)
    large = mlp(64, 128, 128, 10)
    pretrain(large, lambda rows: F.cross_entropy(large(images[rows]), labels[rows]), 1408, 250)

    class Distiller(AdamModule):
        lr = 5e-3
        temperature = 5.0

        def __init__(self):
            super().__init__()
            self.large = frozen(large)
            self.small = mlp(64, 32, 10)
            self.kl_div = nn.KLDivLoss(reduction="batchmean", log_target=True)

        def losses(self, batch, stage):
            images, labels = batch
            with torch.no_grad():
                large_logits = self.large(images)
            output = self.small(images)
            soft_targets = (large_logits / self.temperature).log_softmax(-1)
            soft_prob = ((output if mended else large_logits) / self.temperature).log_softmax(-1)
            kl_div = self.kl_div(soft_prob, soft_targets)
            nll = F.cross_entropy(output, labels)
            loss = 10 * kl_div + 0.5 * nll
            shown = {"loss": loss, "kl_div": kl_div, "nll": nll, "acc": accuracy(output, labels)}
            self.log_dict({f"{stage}_{name}": value for name, value in shown.items()})
            return loss

        def training_step(self, batch):
            return self.losses(batch, "train")

        def validation_step(self, batch):
            self.losses(batch, "val")

    model = Distiller()
    trainer = make_trainer(max_epochs=6)
    trainer.fit(model, train, val)
    with torch.no_grad():
        soft = [(net(images[1408:]) / 5).log_softmax(-1) for net in (model.small, large)]
    return {
        "shown_kl": trainer.callback_metrics["val_kl_div"],
        "true_kl": model.kl_div(*soft),
        "val_acc": trainer.callback_metrics["val_acc"],
    }
