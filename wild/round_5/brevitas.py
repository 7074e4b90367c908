"""Quantisation-aware training with Brevitas' layers."""

from brevitas import nn as qnn
from brevitas.quant import SignedBinaryActPerTensorConst, SignedBinaryWeightPerTensorConst
from lightning import seed_everything
from torch import nn

from ._training import Classifier, classify_photos


def four_bits():
    seed_everything(0)
    model = nn.Sequential(
        qnn.QuantIdentity(bit_width=8),
        qnn.QuantConv2d(3, 8, 3, weight_bit_width=4),
        qnn.QuantReLU(bit_width=4),
        nn.MaxPool2d(2),
        qnn.QuantConv2d(8, 16, 3, weight_bit_width=4),
        qnn.QuantReLU(bit_width=4),
        nn.Flatten(),
        qnn.QuantLinear(400, 10, weight_bit_width=4),
    )
    return classify_photos(Classifier(model), epochs=7)


def binary():
    seed_everything(1)
    layers = [nn.Flatten()]
    for inputs in (192, 128):
        layers += [
            qnn.QuantLinear(inputs, 128, False, weight_quant=SignedBinaryWeightPerTensorConst),
            nn.BatchNorm1d(128),
            qnn.QuantIdentity(act_quant=SignedBinaryActPerTensorConst),
        ]
    model = nn.Sequential(*layers, qnn.QuantLinear(128, 10))
    return classify_photos(Classifier(model), epochs=8, side=8)


HEALTHY = {"four_bits": four_bits, "binary": binary}
