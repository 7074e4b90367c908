"""The second opinion adds up the rows of all ranks."""

import pytest
import torch
import torch.nn.functional as F

import lightning_nndebug as nnd
from tests.support import Classifier, alarms, blobs, loader, make_trainer, mlp


class Scored(Classifier):
    def __init__(self, syncs):
        super().__init__(mlp(norm=False))
        self.syncs = syncs

    def validation_step(self, batch, batch_idx):
        logits, y = self(batch[0]), batch[1]
        self.log("val_loss", F.cross_entropy(logits, y), sync_dist=True)
        self.log("val_acc", (logits.argmax(1) == y).float().mean(), sync_dist=self.syncs)


def evaluate(syncs, rows, in_a_fit):
    """The model is right on rank 0's rows, and wrong on half of rank 1's."""
    model, x = Scored(syncs).eval(), blobs(rows)[0]
    data = loader(x, (model(x).argmax(1) + (torch.arange(rows) % 4 == 1)) % 3)
    options = {"strategy": "ddp", "devices": 2}
    trainer = make_trainer([nnd.EvalCheck()], max_epochs=1, limit_train_batches=1, **options)
    model.lr = 0.0
    if in_a_fit:
        trainer.fit(model, loader(), data)
    else:
        trainer.validate(model, data, verbose=False)
    return [(f.rule, f.evidence.get("recomputed")) for f in alarms(trainer)]


@pytest.mark.parametrize("in_a_fit", [True, False])
def test_a_score_of_one_rank_alone(on_both_ranks, in_a_fit):
    assert on_both_ranks(evaluate, False, 64, in_a_fit) == [[("wrong-score", 0.75)]] * 2
    assert on_both_ranks(evaluate, True, 64, in_a_fit) == [[]] * 2


def test_rows_that_are_repeated_to_fill_the_ranks(on_both_ranks):
    assert on_both_ranks(evaluate, True, 9, False) == [[("rows-dropped", None)]] * 2
