"""Where in its data a resumed fit goes on."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import lightning_nndebug as nnd
from tests.support import Classifier, blobs, fit, loader, rules, told

BATCHES = 8


def in_order():
    return loader(*blobs(16 * BATCHES))


def shuffled():
    return loader(*blobs(16 * BATCHES), shuffle=True)


def streamed():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(in_order())

    return DataLoader(Stream(), batch_size=None)


def constant():
    return loader(*(column.repeat(BATCHES, *[1] * (column.ndim - 1)) for column in blobs(16)))


class Stateful:
    def __init__(self):
        self.batches, self.position = list(in_order()), 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        while self.position < BATCHES:
            self.position += 1
            yield self.batches[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def resumed(data, step, watched=True, **options):
    saving = L.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=step)
    saving.save_top_k = -1
    callbacks = [saving, *[nnd.CheckpointCheck()] * watched]
    fit(Classifier(), data(), callbacks, enable_checkpointing=True, **options)
    path = f"saved/step={step}.ckpt"
    return fit(Classifier(), data(), [nnd.CheckpointCheck()], ckpt_path=path, **options)


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize(
    ("data", "step", "options", "repeated"),
    [
        (in_order, 3, {"max_epochs": 1}, 3),
        (in_order, BATCHES + 6, {"max_epochs": 2}, 2),
        (shuffled, 3, {"max_epochs": 1}, 3),
        (streamed, 3, {"max_steps": 7}, 3),
        pytest.param(in_order, BATCHES, {"max_epochs": 2}, 0, id="boundary"),
        pytest.param(streamed, BATCHES, {"max_epochs": 2}, 0, id="end-of-stream"),
        pytest.param(streamed, BATCHES, {"max_steps": 14}, 0, id="end-of-stream-by-steps"),
        pytest.param(Stateful, 3, {"max_epochs": 1}, 0, id="stateful"),
        pytest.param(constant, 3, {"max_epochs": 1}, 0, id="constant"),
        pytest.param(in_order, 17, {"max_epochs": 3}, 0, id="negligible"),
        pytest.param(in_order, 3, {"max_epochs": 1, "watched": False}, 0, id="no-hash"),
    ],
)
def test_a_loader_that_begins_its_epoch_again(data, step, options, repeated):
    trainer = resumed(data, step, **options)

    assert rules(trainer) == ["resume-repeats"] * bool(repeated)
    for finding in told(trainer, "resume-repeats"):
        assert finding.evidence == {"resumed_at": step, "repeated_steps": repeated}
    torch.load(f"saved/step={step}.ckpt", weights_only=True)
