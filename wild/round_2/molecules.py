"""Chemprop's message-passing network, on generated molecules whose properties RDKit computes."""

import random
from functools import partial

import lightning as L
import numpy as np
from chemprop import data, models, nn
from rdkit.Chem import Descriptors, MolFromSmiles

LINKS = ["C", "CC", "C(C)", "C(=O)", "C(O)", "CO", "CN", "C(F)", "CS", "c1ccc(cc1)", "C(Cl)"]


def log_p(molecule):
    return [Descriptors.MolLogP(molecule)]


def weight(molecule):
    return [Descriptors.MolWt(molecule)]


def assays(molecule):
    """Three tasks, with a fifth of the results missing."""
    results = [
        Descriptors.MolLogP(molecule) > 1.5,
        Descriptors.TPSA(molecule) > 30,
        Descriptors.NumHDonors(molecule) > 1,
    ]
    return [np.nan if random.random() < 0.2 else result for result in results]


def fit(head, measure, is_scaled=True, is_shuffled=False):
    L.seed_everything(0)
    names = ["".join(random.choices(LINKS, k=random.randint(2, 5))) for _ in range(704)]
    targets = np.array([measure(MolFromSmiles(name)) for name in names], dtype=float)
    if is_shuffled:
        np.random.shuffle(targets)
    points = [data.MoleculeDatapoint.from_smi(x, y=y) for x, y in zip(names, targets, strict=True)]
    training, held_out = data.MoleculeDataset(points[:640]), data.MoleculeDataset(points[640:])
    unscale = None
    if is_scaled:
        scaler = training.normalize_targets()
        held_out.normalize_targets(scaler)
        unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    training.cache = held_out.cache = True
    predictor = head(n_tasks=targets.shape[1], input_dim=128, output_transform=unscale)
    model = models.MPNN(nn.BondMessagePassing(d_h=128), nn.NormAggregation(), predictor)
    trainer = L.Trainer(max_epochs=20, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(
        model, data.build_dataloader(training), data.build_dataloader(held_out, shuffle=False)
    )


HEALTHY = {
    "regression": partial(fit, nn.RegressionFFN, log_p),
    "evidential": partial(fit, nn.EvidentialFFN, weight),
    "missing_labels": partial(fit, nn.BinaryClassificationFFN, assays, is_scaled=False),
}
PLANTED = {
    "unscaled_target": (("target-scale",), partial(fit, nn.RegressionFFN, weight, is_scaled=False)),
    "shuffled": (
        ("labels-unrelated",),
        partial(fit, nn.RegressionFFN, log_p, is_shuffled=True),
    ),
}
