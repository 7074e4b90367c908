"""Peak tensor memory, on each device that is there."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import lightning_nndebug as nnd
from tests.backends.test_gpu import devices
from tests.support import Classifier, blobs, fit, loader, suite_in_full


@pytest.fixture(autouse=True)
def without_garbage_collection():
    """In a large program it comes too rarely to free a device in time."""
    gc.disable()
    yield
    gc.enable()


def peak_bytes(device, work):
    """The most tensor memory that the work held at once."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@devices
def test_sampled_steps_hold_no_second_copy_of_the_model(device):
    def run(callbacks):
        hidden = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.LayerNorm(512))]
        net = nn.Sequential(nn.Linear(8, 512), *hidden, nn.ReLU(), nn.Linear(512, 3))
        model = Classifier(net, torch.optim.SGD)
        fit(model, None, callbacks, accelerator=device, devices=1, max_steps=4)

    model_bytes = 8 * 512 * 512 * 4
    run([])  # The libraries' workspaces are allocated once.
    bare = peak_bytes(device, lambda: run([]))

    watched = peak_bytes(device, lambda: run(nnd.default_callbacks(preflight=False)))

    assert bare > 2 * model_bytes
    assert watched - bare < model_bytes / 2


class Tagger(Classifier):
    """Its logits take far more memory than its weights, as those of a language model do."""

    def __init__(self, arrange, classes=2048):
        super().__init__(nn.Sequential(nn.Embedding(64, 4), nn.Linear(4, classes)))
        self.arrange = arrange

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(*self.arrange(self(batch[0]), batch[1]))


def flattened(scores, labels):
    return scores.flatten(0, 1), labels.flatten()


def classes_second(scores, labels):
    return scores.transpose(1, 2), labels


def tag(device, arrange, callbacks, steps):
    tokens = torch.randint(64, (64, 256), generator=torch.Generator().manual_seed(0))
    data = loader(tokens, tokens.flip(0), batch_size=16)
    return fit(Tagger(arrange), data, callbacks, accelerator=device, devices=1, max_steps=steps)


LOGITS = 16 * 256 * 2048 * 4


@devices
@pytest.mark.parametrize("arrange", [flattened, classes_second])
@pytest.mark.slow
def test_sampled_steps_keep_no_logits(device, arrange):
    run = partial(tag, device, arrange, steps=4)
    run([])
    bare = peak_bytes(device, lambda: run([]))

    watched = peak_bytes(device, lambda: run(nnd.default_callbacks(preflight=False)))

    assert bare > 2 * LOGITS
    assert watched - bare < LOGITS / 4


@devices
def test_the_preflight_does_not_pile_up_logits(device):
    run = partial(tag, device, flattened, steps=1)
    preflight = nnd.OverfitBatchSanity(nnd.Thresholds(overfit_steps=4), on_failure="warn")
    run([])
    bare = peak_bytes(device, lambda: run([]))

    assert peak_bytes(device, lambda: run([preflight])) < 1.5 * bare
    assert preflight.result.not_checked == {}


def wide(device, callbacks, data=None, steps=3):
    net = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
    model = Classifier(net, lr=1e-4)
    return fit(model, data, callbacks, accelerator=device, devices=1, max_steps=steps)


WEIGHTS = 1024 * 1024 * 4


@devices
def test_the_copy_of_the_preflight_is_gone_before_the_fit_needs_its_memory(device):
    wide(device, [])
    bare = peak_bytes(device, lambda: wide(device, []))

    tried = peak_bytes(device, lambda: wide(device, [nnd.OverfitBatchSanity()]))

    # Beside the real weights and gradients lies a whole training state, in place of two moments.
    assert tried - bare < 2.5 * WEIGHTS


@devices
@pytest.mark.parametrize("kind", ["parameter", "buffer", "attribute", "moved"])
def test_frozen_weights_and_other_data_are_never_copied(device, kind):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            table = torch.ones(2**21, 8, device=device)
            if kind == "buffer":
                self.register_buffer("table", table)
            else:
                self.table = nn.Parameter(table, False) if kind != "attribute" else table

        def forward(self, x):
            if kind == "moved":
                self.to(x.device)
            return self.net(x * self.table[:16])

    (x, y), suite, model = blobs(), suite_in_full(), Model()
    x[40] = torch.nan

    def run():
        return fit(model, loader(x, y), suite, accelerator=device, devices=1, max_steps=4)

    assert peak_bytes(device, run) < model.table.nbytes / 8
    assert suite[-1].result.passed
    assert nnd.findings(model.trainer)[0].evidence["stage"] == "input"


@devices
def test_the_gradients_of_a_traced_nan_are_let_go(device):
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt()

    def live_bytes(callbacks):
        net = nn.Sequential(nn.Linear(8, 1024, bias=False), Root(), nn.Linear(1024, 1024))
        x, y = blobs()
        x[20] = 0
        gc.collect()
        fit(Classifier(net), loader(x, y), callbacks, accelerator=device, devices=1, max_steps=3)
        held = [p.grad for p in gc.get_objects() if type(p) is nn.Parameter]
        return sum(gradient.nbytes for gradient in held if gradient is not None)

    assert live_bytes([nnd.NonFiniteGuard()]) - live_bytes([]) < WEIGHTS / 2


@pytest.mark.gpu
def test_a_fit_that_leaves_no_room_for_the_preflight_goes_on_without_it():
    def run(callbacks):
        net = nn.Sequential(nn.Linear(8, 8192), nn.Linear(8192, 8192), nn.Linear(8192, 3))
        model = Classifier(net, torch.optim.SGD, lr=1e-4)
        return fit(model, None, callbacks, accelerator="cuda", devices=1, max_steps=12)

    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2.6 * 8192**2 * 4
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    suite = suite_in_full()
    try:
        trainer = run(suite)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert trainer.global_step == 12
    assert "memory" in suite[-1].result.not_checked["cannot-overfit"].lower()
