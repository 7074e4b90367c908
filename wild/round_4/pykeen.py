"""PyKEEN's Lightning modules, on the knowledge graphs that it bundles."""

from functools import partial

from lightning import seed_everything
from pykeen.contrib.lightning import LCWALitModule, SLCWALitModule
from pykeen.evaluation import RankBasedEvaluator
from pytorch_lightning import Trainer

from wild.round_3._training import QUIET


def train(kind, model, dataset, epochs, seed, width=64, **settings):
    seed_everything(seed)
    sizes = {"embedding_dim": width, "random_seed": seed}
    module = kind(dataset=dataset, model=model, model_kwargs=sizes, **settings)
    Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET).fit(module)
    graph = module.dataset
    ranks = RankBasedEvaluator().evaluate(
        module.model,
        graph.testing.mapped_triples[:200],
        batch_size=50,
        additional_filter_triples=[graph.training.mapped_triples, graph.validation.mapped_triples],
        use_tqdm=False,
    )
    return {"rank over that of guessing": ranks.get_metric("adjusted_arithmetic_mean_rank")}


sampled = partial(train, SLCWALitModule, batch_size=128, learning_rate=0.01)
all_tails = partial(train, LCWALitModule, batch_size=64, learning_rate=0.01)

HEALTHY = {
    "transe": partial(sampled, "transe", "umls", epochs=12, seed=0),
    "rotate": partial(sampled, "rotate", "kinships", epochs=8, seed=1),
    "distmult": partial(sampled, "distmult", "umls", epochs=12, seed=2),
    "tucker": partial(all_tails, "tucker", "umls", epochs=25, seed=3, width=32),
    "proje": partial(all_tails, "proje", "umls", epochs=20, seed=4, width=32),
}
PLANTED = {
    "tucker_high_rate": (("lr-too-high",), partial(HEALTHY["tucker"], learning_rate=3.0)),
}
