"""Sentence Transformers' losses, which learn to which desk a request belongs.

The pretrained encoder keeps two of its layers and has its word table frozen, to be quick.
"""

import random
from functools import partial

import torch
from lightning import seed_everything
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, get_linear_schedule_with_warmup

from wild.round_3._training import Plain, accuracy, fit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
DESKS = [
    ("invoice", "refund", "card", "receipt"),
    ("parcel", "courier", "address", "label"),
    ("password", "login", "profile", "email"),
    ("screen", "battery", "cable", "keyboard"),
    ("flight", "hotel", "ticket", "seat"),
    ("salary", "holiday", "contract", "shift"),
    ("window", "heating", "door", "roof"),
    ("exam", "course", "grade", "essay"),
]
FORMS = ("my {} is {}", "why is the {} {}", "help {} still {}", "our {} seems {}", "{} was {}")
STATES = ("missing", "wrong", "late", "broken", "blocked", "lost", "expired", "damaged")
STEPS, BATCH = 100, 8


def request(desk):
    return random.choice(FORMS).format(random.choice(DESKS[desk]), random.choice(STATES))


def pairs():
    desks = random.sample(range(len(DESKS)), BATCH)
    return [[request(desk) for desk in desks] for _ in range(2)], torch.zeros(BATCH)


def scored_pairs():
    desks = random.choices(range(len(DESKS)), k=BATCH)
    others = [random.choice([desk, random.randrange(len(DESKS))]) for desk in desks]
    alike = torch.tensor(desks) == torch.tensor(others)
    return [list(map(request, desks)), list(map(request, others))], alike.float()


def labelled():
    desks = 4 * random.sample(range(len(DESKS)), 4)
    return [list(map(request, desks))], torch.tensor(desks)


class Tuner(Plain):
    def __init__(self, objective, lr, interval):
        super().__init__(objective, lr)
        self.interval = interval

    def loss(self, columns, labels):
        return self.model([dict(column) for column in columns], labels)

    def configure_optimizers(self):
        trainable = [p for p in self.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trainable, self.lr, weight_decay=0.0, fused=True)
        total = self.trainer.estimated_stepping_batches
        schedule = get_linear_schedule_with_warmup(optimizer, total // 10, total)
        return [optimizer], [{"scheduler": schedule, "interval": self.interval}]


def pretrained():
    model = SentenceTransformer(NAME, device="cpu", config_kwargs={"num_hidden_layers": 2})
    model[0].auto_model.embeddings.requires_grad_(False)
    return model


def static():
    table = StaticEmbedding(AutoTokenizer.from_pretrained(NAME), embedding_dim=32)
    return SentenceTransformer(modules=[table], device="cpu")


def nearest_neighbour(model):
    desks = torch.arange(len(DESKS)).repeat(16)
    vectors = model.encode(list(map(request, desks.tolist())), convert_to_tensor=True)
    nearest = model.similarity(vectors[16:], vectors[:16]).argmax(1)
    return accuracy(desks[nearest], desks[16:])


def tune(build, objective, draw, seed, lr=5e-5, steps=STEPS, interval="step"):
    seed_everything(seed)
    model = build()
    untrained = nearest_neighbour(model)["accuracy"]
    drawn = [draw() for _ in range(steps)]
    data = [([dict(model.preprocess(texts)) for texts in columns], y) for columns, y in drawn]
    module = Tuner(objective(model), lr, interval).train()
    fit(module, DataLoader(data, batch_size=None), epochs=1, gradient_clip_val=1.0)
    return {**nearest_neighbour(model), "untrained": untrained}


def nested(model):
    return losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [32, 16, 8])


ranking = partial(tune, pretrained, losses.MultipleNegativesRankingLoss, pairs, 0)

HEALTHY = {
    "ranking": ranking,
    "cosine": partial(tune, pretrained, losses.CosineSimilarityLoss, scored_pairs, 1, lr=2e-4),
    "triplets": partial(tune, pretrained, losses.BatchAllTripletLoss, labelled, 2, lr=1e-4),
    "static_nested": partial(tune, static, nested, pairs, 3, lr=0.2, steps=250),
}
PLANTED = {"ranking_warmup_by_epoch": (("lr-schedule",), partial(ranking, interval="epoch"))}
