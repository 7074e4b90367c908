"""Lightning-AI/tutorials. Widths, images and batches shrink; optimizers and schedules stay."""

from functools import partial

import pytorch_lightning as pl
import torch
import torchvision
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms import v2

from wild import data

from ._scripts import definitions

CPU = torch.device("cpu")


def lesson(folder, **given):
    pl.seed_everything(42)
    return definitions(f"tutorials/*/{folder}*/*.py", device=CPU, **given)


def fit(model, loaders, epochs, callbacks=(), **options):
    callbacks = [*callbacks, LearningRateMonitor("epoch")]
    options |= {"accelerator": "cpu", "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, **options)
    trainer.fit(model, *loaders)
    return trainer


def split(make, count, size, batch, convert=lambda images: images):
    train, held_out = make(count, size), make(4 * batch, size, held_out=True)
    return (
        data.batches(convert(train[0]), train[1], size=batch),
        data.batches(convert(held_out[0]), held_out[1], size=batch, shuffle=False),
    )


def hello_world(is_shuffled=False):
    notebook = lesson("mnist-hello-world", constants=["config"])
    model = notebook.LitMNIST()
    model.prepare_data = model.setup = lambda *_, **__: None
    for name, count in ("train", 9600), ("val", 320), ("test", 320):
        images, labels = data.digits(count, 28, held_out=name != "train")
        labels = data.shuffled(labels) if is_shuffled else labels
        setattr(model, f"mnist_{name}", TensorDataset((images - 0.1307) / 0.3081, labels))
    fit(model, (), 3, logger=CSVLogger("logs")).test(ckpt_path="best")


ADAM = ("Adam", {"lr": 1e-3, "weight_decay": 1e-4})
SGD = ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4})


def convnets():
    return lesson("04", constants=["model_dict", "act_fn_by_name", "resnet_blocks_by_name"])


def convnet(name, optimizer, epochs=4, **sizes):
    notebook = convnets()
    notebook.model_dict[name] = getattr(notebook, name)
    fit(notebook.CIFARModule(name, sizes, *optimizer), split(data.photos, 1280, 8, 32), epochs)


def reverse_sequences(is_scheduled=True):
    notebook = lesson("05")
    sizes = {"input_dim": 10, "model_dim": 32, "num_classes": 10, "num_heads": 1, "num_layers": 1}
    model = notebook.ReversePredictor(**sizes, lr=5e-4, warmup=50, max_iters=1000)
    if not is_scheduled:
        del notebook.TransformerPredictor.optimizer_step
    train = DataLoader(notebook.ReverseDataset(10, 16, 6400), 32, shuffle=True)
    held_out = DataLoader(notebook.ReverseDataset(10, 16, 256), 128)
    fit(model, (train, held_out), 5, gradient_clip_val=5)


def set_anomalies():
    notebook = lesson("05")
    centres, loaders = torch.randn(20, 64), []
    for each, is_training in (80, True), (10, False):
        labels = torch.arange(20).repeat(each)
        features = (centres[labels] + 0.7 * torch.randn(len(labels), 64)).relu()
        sets = notebook.SetAnomalyDataset(features, labels, train=is_training)
        loaders.append(DataLoader(sets, 32, shuffle=is_training))
    sizes = {"input_dim": 64, "model_dim": 64, "num_classes": 1, "num_heads": 4, "num_layers": 2}
    noise = {"dropout": 0.1, "input_dropout": 0.1}
    model = notebook.AnomalyPredictor(**sizes, **noise, lr=5e-4, warmup=100, max_iters=400)
    fit(model, loaders, 8, gradient_clip_val=2)


def energy_model():
    model = lesson("07").DeepEnergyModel((1, 28, 28), batch_size=8, hidden_features=16)
    loaders = split(data.digits, 240, 28, 8, lambda images: 2 * images - 1)
    fit(model, loaders, 2, gradient_clip_val=0.1)


def conv_autoencoder(convert=lambda images: 2 * images - 1):
    notebook = lesson("08")
    loaders = split(data.colour_digits, 800, 32, 16, convert)
    drawing = notebook.GenerateCallback(loaders[0].dataset[:8][0], every_n_epochs=10)
    fit(notebook.Autoencoder(base_channel_size=16, latent_dim=64), loaders, 4, [drawing])


def flow():
    notebook = lesson("09")
    loaders = split(data.digits, 200, 8, 8, lambda images: (255 * images).int())
    notebook.train_set, mask = loaders[0].dataset, notebook.create_checkerboard_mask
    notebook.create_checkerboard_mask = lambda h, w, invert: mask(8, 8, invert)
    fit(notebook.create_simple_flow(use_vardeq=True), loaders, 2, gradient_clip_val=1.0)


def pixel_cnn(sees_its_pixel=False):
    notebook = lesson("10")
    loaders = split(data.digits, 800, 8, 16, lambda images: (255 * images).long())
    notebook.train_set = loaders[0].dataset
    model = notebook.PixelCNN(c_in=1, c_hidden=16)
    if sees_its_pixel:
        model.conv_hstack = notebook.HorizontalStackConvolution(1, 16, mask_center=False)
    fit(model, loaders, 4)


def vision_transformer(batch_first=False):
    notebook = lesson("11")
    loaders = split(data.photos, 2400, 16, 32)
    notebook.train_loader = loaders[0]
    sizes = {"embed_dim": 64, "hidden_dim": 128, "num_heads": 8, "num_layers": 2, "dropout": 0.2}
    task = {"patch_size": 4, "num_channels": 3, "num_patches": 16, "num_classes": 10}
    model = notebook.ViT(sizes | task, lr=3e-4)
    for block in model.model.transformer:
        block.attn.batch_first = batch_first
    fit(model, loaders, 4)


def few_shot_lesson():
    notebook = lesson("12")
    sizes = {"growth_rate": 8, "block_config": (2, 2), "bn_size": 2, "num_init_features": 16}
    notebook.get_convnet = lambda output_size: torchvision.models.DenseNet(
        **sizes, num_classes=output_size
    )
    return notebook


def textures(classes, each):
    """Many classes, so that those of validation are new."""
    labels = torch.arange(classes).repeat(each)
    patterns = torch.randn(classes, 3, 2, 2)[labels] + 0.8 * torch.randn(len(labels), 3, 2, 2)
    images = F.interpolate(patterns, 16, mode="bilinear")
    return TensorDataset(images + 0.3 * torch.randn_like(images), labels)


EPISODE = {"N_way": 5, "K_shot": 4, "include_query": True}


def protonet():
    notebook, loaders = few_shot_lesson(), []
    for classes, shuffle in (80, True), (10, False):
        images = textures(classes, 40)
        episodes = notebook.FewShotBatchSampler(images.tensors[1], **EPISODE, shuffle=shuffle)
        loaders.append(DataLoader(images, batch_sampler=episodes))
    fit(notebook.ProtoNet(proto_dim=64, lr=2e-4), loaders, 4)


def protomaml():
    notebook, loaders = few_shot_lesson(), []
    for classes, tasks in (40, 2), (10, 1):
        images = textures(classes, 40)
        sampler = notebook.TaskBatchSampler(images.tensors[1], tasks, **EPISODE, shuffle=tasks > 1)
        collate = sampler.get_collate_fn()
        loaders.append(DataLoader(images, batch_sampler=sampler, collate_fn=collate))
    rates = {"lr": 1e-3, "lr_inner": 0.1, "lr_output": 0.1}
    fit(notebook.ProtoMAML(proto_dim=64, num_inner_steps=1, **rates), loaders, 4)


def views(count, number, held_out=False):
    """A loader of several random crops of each image."""
    crop = v2.RandomResizedCrop(8, scale=(0.5, 1.0))

    def view(image):
        return data.standardised(crop(image) * (0.7 + 0.6 * torch.rand(3, 1, 1)))

    def collate(rows):
        return default_collate([([view(x) for _ in range(number)], y) for x, y in rows])

    images = TensorDataset(*data.colour_digits(count, 16, held_out))
    return DataLoader(images, 32, shuffle=not held_out, collate_fn=collate)


def small_resnet(outputs):
    return convnets().ResNet(num_classes=outputs, num_blocks=[1, 1, 1])


def simclr():
    model = lesson("13").SimCLR(128, lr=5e-4, temperature=0.07, weight_decay=1e-4, max_epochs=5)
    model.convnet = nn.Sequential(small_resnet(512), *model.convnet.fc[1:])
    fit(model, (views(960, 2), views(64, 2, held_out=True)), 5)


def linear_probe(has_softmax=False):
    model = lesson("13").LogisticRegression(64, 10, lr=1e-3, weight_decay=1e-3, max_epochs=100)
    if has_softmax:
        model.model = nn.Sequential(model.model, nn.Softmax(1))
    loaders = split(data.digits, 512, 8, 64, lambda images: images.flatten(1))
    fit(model, loaders, 100, check_val_every_n_epoch=10)


def barlow_twins():
    notebook, encoder = lesson("barlow-twins"), small_resnet(10)
    encoder.output_net[-1] = nn.Identity()
    model = notebook.BarlowTwins(encoder, 64, num_training_samples=256, batch_size=32)
    probe = notebook.OnlineFineTuner(encoder_output_dim=64, num_classes=10)
    fit(model, (views(256, 3), views(32, 3, held_out=True)), 20, [probe])


def one_cycle(averages=False):
    """As published, the averaging phase trains through the copy that its optimizer lacks."""
    loaders = split(data.photos, 2560, 8, 64)
    # It divides 45,000 images by this to get the steps of an epoch.
    notebook = lesson("cifar10-baseline", BATCH_SIZE=45000 // len(loaders[0]))
    notebook.create_model = partial(small_resnet, 10)
    model = notebook.SWAResnet(small_resnet(10)) if averages else notebook.LitResnet(lr=0.05)
    fit(model, loaders, 5, logger=CSVLogger("logs")).test(model, loaders[1])


HEALTHY = {
    "hello_world": hello_world,
    "googlenet": partial(convnet, "GoogleNet", ADAM, epochs=2),
    "resnet": partial(convnet, "ResNet", SGD),
    "densenet": partial(convnet, "DenseNet", ADAM, num_layers=[3, 3, 3]),
    "reverse_sequences": reverse_sequences,
    "set_anomalies": set_anomalies,
    "energy_model": energy_model,
    "conv_autoencoder": conv_autoencoder,
    "flow": flow,
    "pixel_cnn": pixel_cnn,
    "vision_transformer": vision_transformer,
    "protonet": protonet,
    "protomaml": protomaml,
    "simclr": simclr,
    "linear_probe": linear_probe,
    "barlow_twins": barlow_twins,
    "one_cycle": one_cycle,
}
PLANTED = {
    "hello_world_shuffled": (("labels-unrelated",), partial(hello_world, is_shuffled=True)),
    "resnet_lr": (("lr-too-high",), partial(convnet, "ResNet", ("SGD", SGD[1] | {"lr": 30.0}))),
    "reverse_stuck_in_warmup": (
        ("lr-schedule", "weights-frozen"),
        partial(reverse_sequences, is_scheduled=False),
    ),
    "conv_autoencoder_unscaled": (
        ("input-scale", "target-scale", "output-range"),
        partial(conv_autoencoder, lambda images: 255 * images),
    ),
    "pixel_cnn_leak": (("future-leak", "target-leak"), partial(pixel_cnn, sees_its_pixel=True)),
    "vit_attends_over_batch": (("batch-mixing",), partial(vision_transformer, batch_first=True)),
    "linear_probe_softmax": (("double-softmax",), partial(linear_probe, has_softmax=True)),
    "averaging_as_published": (
        ("not-in-optimizer", "no-gradient"),
        partial(one_cycle, averages=True),
    ),
}
