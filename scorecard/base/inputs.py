"""Runs with a fault in the data."""

from sklearn.datasets import load_breast_cancer
from torch.optim import SGD
from torch.utils.data import DataLoader

from scorecard.data import SampleStream, digits, loaders, shuffled, standardise
from scorecard.modules import Classifier
from scorecard.networks import convnet, mlp
from scorecard.registry import case, make_run


@case("input-scale", also_fair=("activation-scale", "dead-units", "exploding-gradient"))
def raw_tabular_features(mended=False):
    """Columns that reach the thousands go into the network unscaled."""
    x, y = shuffled(load_breast_cancer())
    model = Classifier(mlp(30, 32, 32, 2), SGD, lr=0.02)
    return make_run(model, loaders(standardise(x) if mended else x, y))


@case(
    "labels-unrelated",
    None,
    "https://github.com/NoahVl/Explaining-In-Style-Reproducibility-Study/issues/9",
)
def images_listed_in_another_order(mended=False):
    """Images come in file-name order (1, 10, 100, ...) and labels in numeric order."""
    x, y = digits(1, 8, 8)
    listing = sorted(range(len(x)), key=int if mended else str)
    return make_run(Classifier(convnet()), loaders(x[listing], y))


@case("repeated-batch", None, "https://github.com/TorchDSP/torchsig/pull/361")
def workers_share_one_seed(mended=False):
    """Four loader workers draw from equal generators, so every batch arrives four times."""
    x, y = digits()
    stream = SampleStream(x[:1500], y[:1500], stride=1 if mended else 0)
    data = DataLoader(stream, 8, num_workers=4), loaders(x, y)[1]
    return make_run(Classifier(mlp(64, 48, 10), lr=1e-2), data, 160, val_check_interval=40)
