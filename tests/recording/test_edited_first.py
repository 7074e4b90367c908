"""What a replay learns about a call's noise must hold for the next, which may have other edits."""

import torch

from lightning_nndebug.recording.edits import without_dropout
from lightning_nndebug.recording.replay import Replay, apart, replaying
from tests.recording.steps import on_recording
from tests.support import Classifier


def test_a_replay_after_one_without_dropout_leaves_the_random_stream_alone():
    def work(fit, recording):
        before = torch.get_rng_state()
        with apart():
            Replay(recording).run(edits=[without_dropout])
        with replaying(recording):
            return torch.equal(torch.get_rng_state(), before)

    assert on_recording(work, Classifier())
