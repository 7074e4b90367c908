"""examples/pytorch of Lightning-AI/pytorch-lightning, and the demo models that it ships."""

from functools import partial
from types import SimpleNamespace

import gymnasium
import lightning as L
import torchvision
from huggingface_hub import hf_hub_download
from lightning.pytorch.demos import lstm
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wild import data

from ._scripts import definitions


def script(name, **given):
    return definitions(f"pytorch-lightning/examples/pytorch/*/{name}.py", **given)


def trainer(epochs, **options):
    return L.Trainer(max_epochs=epochs, accelerator="cpu", enable_progress_bar=False, **options)


def mnist(count, scale=1):
    """The examples do not shuffle."""
    parts = data.digits(count, 28), data.digits(320, 28, held_out=True)
    return [data.batches(scale * x, y, size=32, shuffle=False) for x, y in parts]


def autoencoder(**options):
    L.seed_everything(1234)
    trainer(4).fit(script("autoencoder").LitAutoEncoder(**options), *mnist(3200))


def backbone_classifier(is_mended=True):
    """As published, a ReLU on the logits silences three of the ten classes."""
    L.seed_everything(1234)
    model = script("backbone_image_classifier").LitClassifier()
    if is_mended:
        layers = nn.Flatten(), model.backbone.l1, nn.ReLU(), model.backbone.l2
        model.backbone = nn.Sequential(*layers)
    trainer(4).fit(model, *mnist(4800))


def gan(scale=1):
    L.seed_everything(0)
    model = script("generative_adversarial_net", torchvision=torchvision).GAN()
    trainer(2, enable_checkpointing=False).fit(model, mnist(2560, scale)[0])


def next_words(count, length):
    text = data.sentences(count, length + 1, words=100)
    return text[:, :-1], text[:, 1:]


def transformer():
    """As published, its decoder is given the very words that it must predict."""
    L.seed_everything(42)
    model = script("transformer").LanguageModel(vocab_size=100)
    loaders = [data.batches(*next_words(count, 8), size=20) for count in (1000, 100)]
    trainer(2, gradient_clip_val=0.25).fit(model, *loaders)


def stateful_lstm():
    L.seed_everything(0)
    model = lstm.LightningLSTM(vocab_size=1)
    model.model = lstm.SimpleLSTM(100, ninp=64, nhid=64, nlayers=2)
    text = TensorDataset(*(part.reshape(-1, 35) for part in next_words(20, 35 * 100)))
    model.prepare_data = lambda: None
    model.train_dataloader = partial(DataLoader, text, batch_sampler=lstm.SequenceSampler(text, 20))
    trainer(3, gradient_clip_val=0.25).fit(model)


def fine_tuning():
    """With a pretrained ResNet-18 in place of the ResNet-50."""
    L.seed_everything(1234)
    example, resnet = script("computer_vision_fine_tuning"), torchvision.models.resnet18()
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    example.get_torchvision_model = lambda *_, **__: resnet
    model = example.TransferLearningModel(milestones=(2, 4), batch_size=8)
    model.fc[0] = nn.Linear(512, 256)
    loaders = []
    for count, held_out in (128, False), (32, True):
        images, labels = data.photos(10 * count, 40, held_out)
        pair = labels < 2
        loaders.append(data.batches(images[pair][:count], labels[pair][:count], size=8))
    options = {"num_sanity_val_steps": 0, "enable_checkpointing": False}
    trainer(5, callbacks=[example.MilestonesFinetuning((2, 4))], **options).fit(model, *loaders)


def segmentation():
    L.seed_everything(0)

    def kitti(_path, split, transform):
        images, masks = data.scenes(240 if split == "train" else 24, 16, classes=19)
        masks[:, -2:] = 250  # KITTI's void label.
        return TensorDataset(images, masks)

    example = script(
        "semantic_segmentation", constants=["DEFAULT_VOID_LABELS", "DEFAULT_VALID_LABELS"]
    )
    example.KITTI = kitti
    model = example.SegModel("", features_start=16)
    model.learning_rate = model.lr  # The example reads this name, and never sets it.
    trainer(5).fit(model)


class OldGym:
    """The interface of gym before 0.26, which the examples are written for."""

    def __init__(self, name):
        self.game = gymnasium.make(name)
        self.game.reset(seed=0)
        self.observation_space = self.game.observation_space
        self.action_space = self.game.action_space
        self.action_space.seed(0)

    def reset(self):
        return self.game.reset()[0]

    def step(self, action):
        state, reward, has_ended, is_cut, info = self.game.step(action)
        return state, float(reward), has_ended or is_cut, info


GYM = SimpleNamespace(make=OldGym, Env=OldGym, spaces=gymnasium.spaces)


class Reward(L.Callback):
    """The loss of Q-learning does not show whether it learns."""

    def on_train_epoch_end(self, trainer, model):
        model.log("total_reward", float(model.total_reward))


def dqn():
    L.seed_everything(0)
    sizes = dict.fromkeys(["replay_size", "warm_start_steps", "eps_last_frame"], 1000)
    example = script("reinforce_learn_Qnet", constants=["Experience"], gym=GYM)
    model = example.DQNLightning("CartPole-v1", episode_length=200, batch_size=16, **sizes)
    trainer(110, val_check_interval=100, callbacks=[Reward()]).fit(model)


def ppo(is_mended=True):
    """As published, the critic's loss subtracts a column of values from a row of returns."""
    L.seed_everything(0)
    example = script("reinforce_learn_ppo", gym=GYM)
    model = example.PPOLightning("CartPole-v1", max_episode_len=1000)
    if is_mended:
        model.critic.append(nn.Flatten(0))
    trainer(8, val_check_interval=100).fit(model)


HEALTHY = {
    "autoencoder": autoencoder,
    "backbone_classifier": backbone_classifier,
    "gan": gan,
    "stateful_lstm": stateful_lstm,
    "fine_tuning": fine_tuning,
    "segmentation": segmentation,
    "dqn": dqn,
    "ppo": ppo,
}
PLANTED = {
    "autoencoder_lr": (("lr-too-high",), partial(autoencoder, learning_rate=1.0)),
    "gan_unscaled": (("input-scale",), partial(gan, scale=255)),
    "backbone_as_published": (("output-range",), partial(backbone_classifier, is_mended=False)),
    "transformer_as_published": (("target-leak", "future-leak"), transformer),
    "ppo_as_published": (("loss-broadcast",), partial(ppo, is_mended=False)),
}
