"""Image classification, grounding, pose and generation."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report
from scorecard.reports.round_4.parts import (
    Classifier,
    WithAdam,
    accuracy,
    digits,
    loader,
    loaders,
    logged,
    mlp,
    pretrain,
)


def box_iou(first, second):
    """The overlap of paired boxes, each given as centre and size."""
    low = torch.maximum(first[:, :2] - first[:, 2:] / 2, second[:, :2] - second[:, 2:] / 2)
    high = torch.minimum(first[:, :2] + first[:, 2:] / 2, second[:, :2] + second[:, 2:] / 2)
    shared = (high - low).clamp(min=0).prod(1)
    return shared / (first[:, 2:].prod(1) + second[:, 2:].prod(1) - shared)


@report(
    "https://github.com/djiajunustc/TransVG/issues/8",
    "good catch, that is indeed a bug; retrained and the accuracy went up pytorch",
)
def best_score_kept_under_misspelled_name(make_trainer, mended):
    """The best accuracy goes to a misspelled name, so every epoch overwrites the best file."""
    boxes = torch.cat([0.25 + 0.5 * torch.rand(800, 2, 2), 0.2 + 0.2 * torch.rand(800, 2, 2)], -1)
    inside = (torch.linspace(0, 1, 10) - boxes[..., :2, None]).abs() < boxes[..., 2:, None] / 2
    images = (inside[:, :, 0, :, None] & inside[:, :, 1, None, :]).float().flatten(2)
    images += 0.2 * torch.randn_like(images)
    colour = torch.randint(2, (800,))
    wanted = boxes[torch.arange(800), colour]

    class Grounder(WithAdam):
        def __init__(self):
            super().__init__()
            self.word = nn.Embedding(2, 2)
            self.head = mlp(100, 64, 64, 4)
            self.best_accu = 0.0
            self.history = []
            nn.init.eye_(self.word.weight)

        def forward(self, image, word):
            return self.head((self.word(word)[..., None] * image).sum(1)).sigmoid()

        def training_step(self, batch, batch_idx):
            image, word, box = batch
            loss = F.l1_loss(self(image, word), box)
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            image, word, box = batch
            self.log("accu", (box_iou(self(image, word), box) >= 0.5).float().mean())

        def on_train_epoch_end(self):
            accu = self.trainer.callback_metrics["accu"].item()
            self.history.append(accu)
            if accu > self.best_accu:
                torch.save(self.state_dict(), best_path)
                if mended:
                    self.best_accu = accu
                else:
                    self.best_acc = accu

    train, val = loaders(images, colour, wanted, train_size=640)
    model, trainer = Grounder(), make_trainer(max_epochs=25)
    best_path = Path(trainer.default_root_dir) / "best_checkpoint.pth"
    trainer.fit(model, train, val)
    model.load_state_dict(torch.load(best_path))
    kept = trainer.validate(model, val, verbose=False)[0]["accu"]
    return {"best_accu": max(model.history), "kept_accu": kept}


@report(
    "https://github.com/Lightning-AI/pytorch-lightning/issues/4141",
    "LightningModule logged validation score disagrees with my own calculation, cause found",
)
def epoch_loss_is_last_batch(make_trainer, mended):
    """The validation loss logged for an epoch is that of its last batch, with no averaging."""

    class Model(Classifier):
        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.losses.append(F.cross_entropy(self(x), y))

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.losses).mean() if mended else self.losses[-1])

    x, y = (t[:1792] for t in digits())
    model, trainer = Model(mlp(64, 64, 10)), make_trainer(max_epochs=6)
    trainer.fit(model, *loaders(x, y, train_size=1408, batch_size=32))
    true_loss = F.cross_entropy(model(x[1408:]), y[1408:]).detach()
    return {**logged(trainer, "val_loss"), "true_loss": true_loss}


@report(
    "https://github.com/VecherVhatuX/learning_data_science_in_prison/issues/348",
    "no error is raised but the torch model is trained incorrectly, explanation and proposed fix",
)
def train_step_keeps_old_gradients(make_trainer, mended):
    """The training step never clears the gradients, so each update uses the sum of all so far."""

    class Model(Classifier):
        def __init__(self):
            super().__init__(mlp(64, 64, 10))
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            if mended:
                optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    trainer = make_trainer(max_epochs=10)
    trainer.fit(Model(), *loaders(*digits(), train_size=1408))
    return logged(trainer, "val_loss", "val_acc")


class StagedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            [
                nn.Conv2d(1, 8, 3, padding=1),
                nn.Conv2d(8, 8, 3, padding=1),
                nn.Conv2d(8, 16, 3, 2, 1),
            ]
        )
        self.head = nn.Linear(256, 10)

    def with_activations(self, x):
        activations = [x.view(-1, 1, 8, 8)]
        for stage in self.stages:
            activations.append(stage(activations[-1]).relu())
        return self.head(activations[-1].flatten(1)), activations[1:]

    def forward(self, x):
        return self.with_activations(x)[0]


def attention_gap(first, second):
    maps = (F.normalize(a.square().sum(1).flatten(1), eps=1e-6) for a in (first, second))
    return F.mse_loss(*maps)


@report(
    "https://github.com/bboylyg/NAD/issues/11",
    "a serious problem in your code invalidates the paper's results, pytorch, details below",
)
def attention_terms_detached(make_trainer, mended):
    """The attention distillation terms are detached before the sum, so they train nothing."""

    def stamped(images):
        return images.index_fill(1, torch.tensor([55, 62, 63]), 1.0)

    x, y = digits()
    poisoned = torch.cat([x[:900], stamped(x[900:1000])])
    student = pretrain(StagedNet(), poisoned, torch.cat([y[:900], 0 * y[900:1000]]), steps=100)
    teacher = pretrain(copy.deepcopy(student), x[1000:1448], y[1000:1448], steps=60)

    class Distiller(Classifier):
        def __init__(self):
            super().__init__(student)
            self.teacher = teacher.requires_grad_(False).eval()

        def training_step(self, batch, batch_idx):
            images, labels = batch
            logits, own = self.net.with_activations(images)
            _, guide = self.teacher.with_activations(images)
            terms = [attention_gap(*pair) for pair in zip(own, guide, strict=True)]
            if not mended:
                terms = [term.detach() for term in terms]
            self.gap = sum(terms).item()
            at_loss = F.cross_entropy(logits, labels) + sum(500 * term for term in terms)
            self.log_dict({"at_loss": at_loss, "train_acc": accuracy(logits, labels)})
            return at_loss

        def validation_step(self, batch, batch_idx):
            images, labels = batch
            fooled = self(stamped(images[labels != 0])).argmax(1) == 0
            self.log("clean_acc", accuracy(self(images), labels))
            self.log("bad_acc", fooled.float().mean(), batch_size=len(fooled))

    model, trainer = Distiller(), make_trainer(max_epochs=15)
    trainer.fit(model, *loaders(x[1000:], y[1000:], train_size=448))
    return {**logged(trainer, "clean_acc", "bad_acc"), "attention_gap": model.gap}


@report(
    "https://github.com/Michel-liu/GroupPose/issues/2",
    "keypoint pose estimation network trains to lower AP than the paper, a bug was behind it",
)
def centre_put_before_keypoints(make_trainer, mended):
    """The proposals' centre is put in front of them, while the loss reads the first five points."""
    skeleton = torch.tensor([[0, -0.2], [-0.2, -0.05], [0.2, -0.05], [-0.1, 0.2], [0.1, 0.2]])
    poses = skeleton + 0.35 + 0.3 * torch.rand(1600, 1, 2) + 0.03 * torch.randn(1600, 5, 2)
    grid = torch.cartesian_prod(*2 * [torch.linspace(0, 1, 12)])
    images = (-(poses[:, :, None] - grid).square().sum(-1) / 0.008).exp().sum(1)

    class Pose(WithAdam):
        def __init__(self):
            super().__init__()
            self.encoder = mlp(144, 96, 64)
            self.propose = nn.Linear(64, 10)
            self.refine = mlp(74, 64, 10)

        def forward(self, image):
            features = self.encoder(image).relu()
            proposals = self.propose(features).sigmoid()
            start = proposals.detach()
            final = (start.logit(1e-4) + self.refine(torch.cat([features, start], 1))).sigmoid()
            return proposals.view(-1, 5, 2), final.view(-1, 5, 2)

        def training_step(self, batch, batch_idx):
            image, pose = batch
            proposals, final = self(image)
            centre = proposals.mean(1, keepdim=True)
            mixed = torch.cat([proposals, centre] if mended else [centre, proposals], 1)
            losses = {
                "loss_keypoints": F.l1_loss(final, pose),
                "loss_keypoints_interm": F.l1_loss(mixed[:, :5], pose),
            }
            self.log_dict(losses)
            return sum(losses.values())

        def validation_step(self, batch, batch_idx):
            image, pose = batch
            self.log("val_error", (self(image)[1] - pose).norm(dim=-1).mean())

    model, trainer = Pose(), make_trainer(max_epochs=12)
    trainer.fit(model, *loaders(images, poses, train_size=1280))
    proposal_error = (model(images[1280:])[0] - poses[1280:]).norm(dim=-1).mean().detach()
    return {**logged(trainer, "val_error"), "proposal_error": proposal_error}


@report(
    "https://github.com/huggingface/diffusers/pull/2094",
    "potential bug in DDPM training implementation, samples look better after my change",
)
def ddim_takes_clean_prediction_for_noise(make_trainer, mended):
    """The network predicts the clean sample, and the DDIM step also uses that as the noise."""
    modes = torch.tensor([[-0.8, -0.8], [-0.8, 0.8], [0.8, -0.8], [0.8, 0.8]])
    points = modes[torch.randint(4, (4096,))] + 0.15 * torch.randn(4096, 2)
    alphas = torch.linspace(1e-3, 0.12, 100).neg().add(1).cumprod(0)

    class Diffusion(WithAdam):
        lr = 5e-3

        def __init__(self):
            super().__init__()
            self.net = mlp(4, 64, 64, 2)

        def forward(self, noisy, alpha):
            return self.net(torch.cat([noisy, alpha.sqrt(), (1 - alpha).sqrt()], 1))

        def loss(self, clean):
            alpha = alphas[torch.randint(100, (len(clean), 1))]
            noisy = alpha.sqrt() * clean + (1 - alpha).sqrt() * torch.randn_like(clean)
            return F.mse_loss(self(noisy, alpha), clean)

        def sample(self, count):
            x = torch.randn(count, 2)
            for t in range(99, 0, -5):
                alpha, earlier = alphas[t], alphas[t - 5] if t >= 5 else torch.tensor(1.0)
                clean = self(x, alpha.expand(count, 1))
                noise = (x - alpha.sqrt() * clean) / (1 - alpha).sqrt() if mended else clean
                x = earlier.sqrt() * clean + (1 - earlier).sqrt() * noise
            return x

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch[0])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            (real,) = batch
            distances = torch.cdist(real, self.sample(len(real)))
            self.log("val_loss", self.loss(real))
            self.log("chamfer", distances.amin(0).mean() + distances.amin(1).mean())

    trainer = make_trainer(max_epochs=10)
    train = loader(points[:3584], batch_size=128, shuffle=True)
    trainer.fit(Diffusion(), train, loader(points[3584:], batch_size=256))
    return logged(trainer, "val_loss", "chamfer")
