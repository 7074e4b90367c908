"""TorchCFM's flow matchers, which carry Gaussian noise to two moons or to digits."""

from functools import partial

import torch
from lightning import seed_everything
from sklearn.datasets import make_moons
from torchcfm import conditional_flow_matching as cfm
from torchcfm.models import MLP
from torchcfm.models.unet import UNetModel

from wild.data import batches, digits
from wild.round_3._training import Plain, fit


class Flow(Plain):
    def __init__(self, model, matcher):
        super().__init__(model)
        self.matcher = matcher

    def velocity(self, t, x):
        return self.model(torch.cat([x, t[:, None]], 1))

    def loss(self, x, *labels):
        t, between, wanted = self.matcher.sample_location_and_conditional_flow(
            torch.randn_like(x), x
        )
        return (self.velocity(t, between, *labels) - wanted).square().mean()


class ImageFlow(Flow):
    def velocity(self, t, x, labels):
        return self.model(t, x, labels)


def moons(matcher, seed):
    """Scored by how far each held-out point is from the nearest sample."""
    seed_everything(seed)
    x = 3 * torch.tensor(make_moons(7000, noise=0.05, random_state=seed)[0]).float() - 1
    module = Flow(MLP(dim=2, time_varying=True), matcher(sigma=0.1))
    fit(module, batches(x[:6400], size=128), epochs=12)
    samples = noise = torch.randn(500, 2)
    for t in torch.arange(20) / 20:
        samples = samples + module.velocity(t.expand(500), samples) / 20
    near, far = (torch.cdist(x[6400:], each).amin(1).mean().item() for each in (samples, noise))
    return {"distance": near, "guessing": far}


def conditional_digits():
    seed_everything(2)
    model = UNetModel((1, 8, 8), 32, 1, channel_mult=(1,), class_cond=True, num_classes=10)
    module, held_out = ImageFlow(model, cfm.TargetConditionalFlowMatcher()), digits(128, 8, True)
    untrained = module.loss(*held_out).item()
    fit(module, batches(*digits(640, 8), size=16), epochs=3)
    return {"loss": module.loss(*held_out).item(), "untrained": untrained}


HEALTHY = {
    "independent": partial(moons, cfm.ConditionalFlowMatcher, 0),
    "optimal_transport": partial(moons, cfm.ExactOptimalTransportConditionalFlowMatcher, 1),
    "conditional_digits": conditional_digits,
}
