"""Vision transformers from vit-pytorch, trained from scratch."""

from functools import partial

from lightning import seed_everything
from vit_pytorch import MAE, SimpleViT, ViT
from vit_pytorch.cct import CCT

from wild.data import photos, shuffled
from wild.round_3._training import fit

from ._training import Classifier, OwnLoss, classify_photos, feed

SMALL = {
    "image_size": 16,
    "patch_size": 4,
    "num_classes": 10,
    "dim": 48,
    "depth": 2,
    "heads": 3,
    "dim_head": 16,
    "mlp_dim": 96,
}


def original():
    seed_everything(0)
    return classify_photos(Classifier(ViT(**SMALL, dropout=0.1, emb_dropout=0.1)), epochs=8)


def simple(**settings):
    seed_everything(1)
    return classify_photos(Classifier(SimpleViT(**SMALL)), epochs=9, **settings)


def compact():
    seed_everything(2)
    model = CCT(
        img_size=16,
        embedding_dim=48,
        kernel_size=3,
        stride=1,
        padding=1,
        n_conv_layers=2,
        num_layers=2,
        num_heads=2,
        mlp_ratio=2,
        num_classes=10,
    )
    return classify_photos(Classifier(model), epochs=5)


def masked():
    seed_everything(3)
    model = MAE(
        encoder=ViT(**SMALL, pool="mean"), decoder_dim=32, decoder_heads=2, decoder_dim_head=16
    )
    module, held_out = OwnLoss(model, 3e-3), photos(192, 16, held_out=True)[0]
    fit(module, *feed(photos(1600, 16)[:1], [held_out], 32), epochs=11)
    return {"squared error": model(held_out).item(), "guessing": held_out.var(0).mean().item()}


HEALTHY = {"original": original, "simple": simple, "compact": compact, "masked": masked}
PLANTED = {
    "simple_shuffled": (
        ("labels-unrelated",),
        partial(simple, alter=lambda x, y: (x, shuffled(y))),
    ),
}
