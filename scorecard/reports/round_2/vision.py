"""Classification, retrieval, segmentation, detection and translation of images."""

import copy
from itertools import chain, product

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from scorecard.reports.registry import report

from .parts import (
    Classifier,
    Detector,
    Learner,
    digits,
    held_out_accuracy,
    iou,
    loader,
    logged,
    normalise,
    rectangles,
    resnet,
    split,
)

LOWER_AT_TEST = (
    "Why is my test performance so much lower than during training? "
    "Edit: solved, it was a bug in this repo's pytorch code"
)
DETECTION = (
    "object detection or keypoint training: mAP jumped after we corrected a long-standing "
    "mistake, pytorch, details of what was wrong"
)


@report(
    "https://github.com/wkentaro/pytorch-fcn/issues/9",
    "Possible bug in the loss computation? segmentation network, torch, "
    "shouldn't this line be different",
)
def pixel_count_overflows_a_byte(make_trainer, mended):
    """The summed pixel loss is divided by a count of labelled pixels that wraps around at 256."""
    fields = F.interpolate(torch.randn(80, 3, 5, 5), size=48, mode="bilinear")
    top = fields.topk(2, dim=1)
    labels = top.indices[:, 0]
    images = 2 * F.one_hot(labels, 3).permute(0, 3, 1, 2) - 0.67 + 1.5 * torch.randn(80, 3, 48, 48)
    labels = labels.masked_fill(top.values[:, 0] - top.values[:, 1] < 0.05, -1)

    class Segmenter(Learner):
        def step(self, batch, stage):
            x, target = batch
            log_p = F.log_softmax(self(x), dim=1)
            mask = target >= 0
            count = mask.sum() if mended else mask.byte().sum(dtype=torch.uint8)
            loss = F.nll_loss(log_p, target, ignore_index=-1, reduction="sum") / count.item()
            acc = (log_p.argmax(1) == target)[mask].float().mean()
            self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": acc})
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val")

    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 3, 1),
    )
    trainer = make_trainer(max_epochs=4)
    trainer.fit(
        Segmenter(net), *split(images / 1.8, labels, n_train=60, batch_size=1, val_batch_size=1)
    )
    return logged(trainer, "val_loss", "val_acc")


@report("https://github.com/KevinMusgrave/pytorch-metric-learning/issues/99", LOWER_AT_TEST)
def reloaded_embedder_left_in_training_mode(make_trainer, mended):
    """The test code rebuilds the embedder from saved weights and never puts it in eval mode."""

    class Retrieval(Learner):
        def training_step(self, batch, batch_idx):
            x, y = batch
            z = F.normalize(self(x))
            distance = (2 - 2 * z @ z.T).clamp(min=1e-6).sqrt()
            same = y[:, None] == y
            positive = same & ~torch.eye(len(y), dtype=torch.bool)
            margins = distance[:, :, None] - distance[:, None, :] + 0.3
            violations = margins[positive[:, :, None] & ~same[:, None, :]].relu()
            loss = violations.sum() / (violations > 0).sum().clamp(min=1)
            self.log("train_loss", loss)
            return loss

        def on_validation_epoch_start(self):
            self.embedded = []

        def validation_step(self, batch, batch_idx):
            self.embedded.append((F.normalize(self(batch[0])), batch[1]))

        def precision_at_1(self):
            z, y = map(torch.cat, zip(*self.embedded, strict=True))
            return (y[(z @ z.T).fill_diagonal_(-2).argmax(1)] == y).float().mean()

        def on_validation_epoch_end(self):
            self.log("val_precision_at_1", self.precision_at_1())

        def on_test_start(self):
            self.embedded = []
            self.net = resnet(16, dropout=0.3)
            self.net.load_state_dict(saved)
            if mended:
                self.net.eval()

        def test_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)

        def on_test_epoch_end(self):
            self.log("test_precision_at_1", self.precision_at_1())

    train, val = split(*digits(), n_train=1280, val_batch_size=32)
    model = Retrieval(resnet(16, dropout=0.3))
    trainer = make_trainer(max_epochs=4)
    trainer.fit(model, train, val)
    during = logged(trainer, "val_precision_at_1")
    saved = copy.deepcopy(model.net.state_dict())
    return during | trainer.test(model, val, verbose=False)[0]


@report("https://github.com/JeasunLok/ResNet-pytorch/issues/1", LOWER_AT_TEST)
def only_training_images_normalised(make_trainer, mended):
    """The training images are normalised, and the held-out ones are left in [0, 1]."""
    x, y = digits(standardise=False)
    train = loader(normalise(x[:1280]), y[:1280], shuffle=True)
    val = loader(normalise(x[1280:]) if mended else x[1280:], y[1280:], batch_size=64)
    trainer = make_trainer(max_epochs=4)
    trainer.fit(Classifier(resnet()), train, val)
    return logged(trainer, "val_loss", "val_acc")


@report("https://github.com/yangze0930/NTS-Net/issues/1", LOWER_AT_TEST)
def eval_call_dropped(make_trainer, mended):
    """The call to ``eval`` before validation is gone, so dropout and batch statistics stay on."""

    class Net(Classifier):
        def on_validation_model_eval(self):
            if mended:
                self.eval()

    x, y = digits()
    # An image list that goes class by class, as fine-grained sets have.
    order = 1280 + y[1280:].argsort()
    train = loader(x[:1280], y[:1280], batch_size=16, shuffle=True)
    val = loader(x[order], y[order], batch_size=16)
    model = Net(resnet(dropout=0.5))
    trainer = make_trainer(max_epochs=3)
    trainer.fit(model, train, val)
    return logged(trainer, "val_acc") | {"true_acc": held_out_accuracy(model, val)}


@report("https://github.com/dbolya/yolact/issues/19", DETECTION, needs_intent=True)
def every_anchor_is_square(make_trainer, mended):
    """An anchor's height is multiplied by the root of its aspect ratio, just like its width."""
    priors = []
    for row, column, ratio in product(range(4), range(4), (1, 0.5, 2)):
        root = ratio**0.5
        height = 0.4 / root if mended else 0.4 * root
        priors.append([(column + 0.5) / 4, (row + 0.5) / 4, 0.4 * root, height])
    priors = torch.tensor(priors)

    class SingleShot(Detector):
        def losses(self, out, truth):
            overlap = iou(priors, truth[:, None])
            positive = (overlap > 0.5) | (overlap == overlap.amax(1, keepdim=True))
            counted = positive | (overlap < 0.4)
            shift = (truth[:, None, :2] - priors[:, :2]) / priors[:, 2:] / 0.1
            stretch = (truth[:, None, 2:] / priors[:, 2:]).log() / 0.2
            target = torch.cat([shift, stretch], -1)
            box = F.smooth_l1_loss(out[..., :4][positive], target[positive], reduction="sum")
            conf = F.cross_entropy(out[..., 4:][counted], positive[counted].long(), reduction="sum")
            return {"box_loss": box / positive.sum(), "conf_loss": conf / positive.sum()}

        def detect(self, out):
            centre = priors[:, :2] + 0.1 * out[..., :2] * priors[:, 2:]
            size = priors[:, 2:] * (0.2 * out[..., 2:4]).exp()
            return torch.cat([centre, size], -1), out[..., 4:].softmax(-1)[..., 1]

    trainer = make_trainer(max_epochs=5)
    trainer.fit(SingleShot(anchors=3, depth=6), *split(*rectangles(1536), n_train=1280))
    return logged(trainer, "mAP", "mAP_50")


@report("https://github.com/ultralytics/yolov3/issues/202", DETECTION)
def box_size_squashed_in_the_loss(make_trainer, mended):
    """The loss puts a sigmoid on the predicted width and height, which decoding reads raw."""
    anchor = 0.3
    grid = torch.tensor([[column, row] for row, column in product(range(4), range(4))])

    class Yolo(Detector):
        def losses(self, out, truth):
            cell = (truth[:, :2] * 4).long()
            index = cell[:, 1] * 4 + cell[:, 0]
            own = out[torch.arange(len(out)), index]
            size = own[:, 2:4] if mended else own[:, 2:4].sigmoid()
            present = F.one_hot(index, 16).float()
            return {
                "xy": F.mse_loss(own[:, :2].sigmoid(), truth[:, :2] * 4 - cell),
                "wh": F.mse_loss(size, (truth[:, 2:] / anchor).log()),
                "conf": F.binary_cross_entropy_with_logits(out[..., 4], present),
            }

        def detect(self, out):
            centre = (out[..., :2].sigmoid() + grid) / 4
            return torch.cat([centre, anchor * out[..., 2:4].exp()], -1), out[..., 4].sigmoid()

    trainer = make_trainer(max_epochs=6)
    trainer.fit(Yolo(anchors=1, depth=5), *split(*rectangles(1536), n_train=1280))
    return logged(trainer, "val_loss", "mAP", "mAP_50")


@report(
    "https://github.com/junyanz/pytorch-CycleGAN-and-pix2pix/issues/5",
    "GAN generator quality much worse than the original implementation, "
    "discovered the reason in the pytorch port",
    needs_intent=True,
)
def least_squares_discriminator_ends_in_sigmoid(make_trainer, mended):
    """The discriminator ignores ``use_sigmoid=False``, so the least-squares loss gets a sigmoid."""

    def generator():
        return nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1), nn.Tanh()
        )

    def discriminator(use_sigmoid):
        layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 3)]
        if use_sigmoid or not mended:
            layers.append(nn.Sigmoid())
        return nn.Sequential(*layers)

    def gan_loss(scores, label):
        return F.mse_loss(scores, torch.full_like(scores, label))

    def negative(images):
        return -0.7 * images

    class CycleGan(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.to_b, self.to_a = generator(), generator()
            self.judge_a = discriminator(use_sigmoid=False)
            self.judge_b = discriminator(use_sigmoid=False)

        def training_step(self, batch, batch_idx):
            a, b = batch
            generators, judges = self.optimizers()
            with generators.toggle_model():
                fake_b, fake_a = self.to_b(a), self.to_a(b)
                fool = gan_loss(self.judge_b(fake_b), 1) + gan_loss(self.judge_a(fake_a), 1)
                cycle = F.l1_loss(self.to_a(fake_b), a) + F.l1_loss(self.to_b(fake_a), b)
                generators.zero_grad()
                self.manual_backward(fool + 2 * cycle)
                generators.step()
            judge_loss = sum(
                (gan_loss(judge(real), 1) + gan_loss(judge(fake.detach()), 0)) / 2
                for judge, real, fake in ((self.judge_a, a, fake_a), (self.judge_b, b, fake_b))
            )
            judges.zero_grad()
            self.manual_backward(judge_loss)
            judges.step()
            self.log_dict({"G": fool, "Cyc": cycle, "D": judge_loss})

        def validation_step(self, batch, batch_idx):
            self.log("val_l1", F.l1_loss(self.to_b(batch[0]), batch[1]))

        def configure_optimizers(self):
            return [
                torch.optim.Adam(chain(a.parameters(), b.parameters()), 3e-3, betas=(0.5, 0.999))
                for a, b in ((self.to_b, self.to_a), (self.judge_a, self.judge_b))
            ]

    x = 1.8 * digits(standardise=False)[0] - 0.9
    train = loader(x[:800], negative(x[800:1600]), batch_size=16, shuffle=True)
    trainer = make_trainer(max_epochs=3)
    trainer.fit(CycleGan(), train, loader(x[1600:], negative(x[1600:])))
    return logged(trainer, "val_l1", "Cyc")
