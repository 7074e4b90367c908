"""Where a NaN began. The replay tests import these cases too."""

import inspect
import math
import random
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_nndebug as nnd
from lightning_nndebug.forensics.capture import Capture
from lightning_nndebug.integrations.lightning.first_batch import on_first_batch
from tests.support import (
    Classifier,
    assert_identical,
    blobs,
    fit,
    loader,
    make_trainer,
    mlp,
    random_state,
    training_state,
)

BAD_STEP = 3
BAD_ROW = 5


def flagged():
    """Six batches whose third column is 1, except for one sample of one batch."""
    x, y = blobs(96)
    flag = torch.ones(96)
    flag[16 * BAD_STEP + BAD_ROW] = 0
    return x, y, flag


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, logits, flag):
        return self.function(logits, flag[:, None])


class Planted(Classifier):
    """Passes its logits through ``fault``, which goes wrong where the flag is zero."""

    def __init__(self, fault, **options):
        super().__init__(**options)
        self.block = Apply(fault)

    def training_step(self, batch, batch_idx):
        x, y, flag = batch
        return F.cross_entropy(self.block(self(x), flag), y)


def log_of_zero(h, flag):
    return h + (h.softmax(1) * flag).log()


def division_by_zero(h, flag):
    return h / flag


def sqrt_at_zero(h, flag):
    return h + (h.square() * flag).sqrt()


def root_of_negative(h, flag):
    return h + (flag - 0.5).sqrt()


def exp_overflow(h, flag):
    return h * (h + 200 * (1 - flag)).exp()


def masked_row(h, flag):
    return (h + torch.zeros_like(flag).masked_fill(flag == 0, -math.inf)).softmax(1)


def float16_range(h, flag):
    return (h + 1e5 * (1 - flag)).half().float()


def division_hidden_by_where(h, flag):
    return torch.where(flag > 0, h / flag, 0.0)


def after_harmless_nans_and_masks(h, flag):
    causal = torch.full((3, 3), -math.inf).triu(1)
    h = h + (h[:, None] + causal).softmax(2).sum(1)
    harmless = (-flag - 1).sqrt()
    return torch.where(harmless.isnan(), h / flag, harmless)


def in_place_on_a_slice(h, flag):
    out = torch.empty_like(h)
    out[:, :1] = h[:, :1]
    out[:, 1:] = h[:, 1:]
    out[:, :1].div_(flag)
    return out


def in_place_log(h, flag):
    return h * flag.clone().log_()


def in_place_reciprocal(h, flag):
    return h * flag.clone().reciprocal_()


def through_a_python_number(h, flag):
    return h * flag.min().log().item()


def inside_a_checkpoint(h, flag):
    return checkpoint(sqrt_at_zero, h, flag, use_reentrant=False)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_origin.py:{first + next(i for i, s in enumerate(lines) if i and text in s)}"


FAULTS = [
    (log_of_zero, "forward", "log", "log-of-zero"),
    (division_by_zero, "forward", "div", "division-by-zero"),
    (sqrt_at_zero, "backward", "sqrt", "sqrt-at-zero"),
    (root_of_negative, "forward", "sqrt", "out-of-domain"),
    (exp_overflow, "forward", "exp", "exp-overflow"),
    (masked_row, "forward", "softmax", "masked-row"),
    (float16_range, "forward", "to_copy", "float16-range"),
    (division_hidden_by_where, "backward", "div", "division-by-zero"),
    (after_harmless_nans_and_masks, "forward", "div", "division-by-zero"),
    (in_place_on_a_slice, "forward", "div", "division-by-zero"),
    (in_place_log, "forward", "log", "log-of-zero"),
    (in_place_reciprocal, "forward", "reciprocal", "division-by-zero"),
    (through_a_python_number, "forward", "log", "log-of-zero"),
    (inside_a_checkpoint, "backward", "sqrt", "sqrt-at-zero"),
]


def finding_of(model, data=None, guard=None, **options):
    """The one finding of an epoch under the guard, whether or not the guard ends it."""
    torch.manual_seed(0)
    trainer = make_trainer([guard or nnd.NonFiniteGuard()], **{"max_epochs": 1, **options})
    try:
        trainer.fit(model, loader(*flagged()) if data is None else data)
    except nnd.NonFiniteError as error:
        assert "[non-finite]" in str(error)
    (finding,) = nnd.findings(trainer)
    return finding


def origin(finding):
    return tuple(finding.evidence.get(key) for key in ("stage", "what", "cause"))


@pytest.mark.parametrize(("fault", "stage", "what", "cause"), FAULTS)
def test_the_operation_and_its_module_are_named(fault, stage, what, cause):
    finding = finding_of(Planted(fault))

    assert origin(finding) == (stage, what, cause)
    assert (finding.where, finding.evidence["at_step"]) == ("block", BAD_STEP)


def test_a_backward_operation_is_traced_to_the_line_of_its_forward():
    assert line_of(sqrt_at_zero, ".sqrt()") in finding_of(Planted(sqrt_at_zero)).message


def test_a_bad_input_is_named_with_its_sample_and_its_batch_in_the_window():
    x, y = blobs(96)
    x[16 * 4 + 7, 2] = math.inf

    finding = finding_of(Classifier(), loader(x, y), accumulate_grad_batches=3)

    assert origin(finding) == ("input", "batch[0]", "bad-data")
    assert (finding.evidence["samples"], finding.evidence["batch"]) == ([7], 4)
    assert finding.where is None


def test_a_nan_input_that_is_handled_is_not_blamed():
    class Imputing(Planted):
        def forward(self, x):
            return self.net(x.nan_to_num())

    x, y, flag = flagged()
    x[:, 0] = math.nan

    assert origin(finding_of(Imputing(log_of_zero), loader(x, y, flag)))[1] == "log"


def test_a_target_that_is_masked_too_late_is_blamed_though_the_loss_is_finite():
    class Masking(Classifier):
        def training_step(self, batch, batch_idx):
            x, _, target = batch
            return (self(x)[:, 0] - target).square().nanmean()

    x, y, flag = flagged()
    finding = finding_of(Masking(), loader(x, y, flag / flag))

    assert origin(finding) == ("input", "batch[2]", "bad-data")
    assert finding.evidence["samples"] == [BAD_ROW]
    assert "out of the loss, but not of backward" in finding.message


def test_a_loss_over_ignored_targets_is_an_empty_mean():
    class Squared(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss * self.net[0].weight.square().sum()  # Or the gradients would be sound.

    x, y = blobs(96)
    y[16:32] = -100

    stage, _, cause = origin(finding_of(Squared(), loader(x, y)))

    assert (stage, cause) == ("loss", "empty-mean")


def test_a_bad_weight_is_named():
    model = Classifier()
    model.net[4].weight.data[0, 0] = math.nan

    finding = finding_of(model, loader())

    assert (finding.where, finding.evidence["stage"]) == ("net.4.weight", "weight")


def test_adams_epsilon_is_named_and_kept_out_of_the_weights():
    model = Classifier(mlp(norm=False))

    finding = finding_of(model, loader(), precision="16-true")

    assert origin(finding) == ("update", "Adam", "epsilon")
    assert_identical(dict(model.net.state_dict()), dict(mlp(norm=False).half().state_dict()))


def test_any_other_update_that_ruins_the_weights_is_named():
    finding = finding_of(Classifier(optimizer=torch.optim.SGD, lr=math.inf), loader())

    assert origin(finding) == ("update", "SGD", "bad-update")
    assert finding.severity == "error"


def test_a_failure_that_does_not_repeat_is_said_not_to():
    class Flaky(Classifier):
        def on_after_backward(self):
            if self.global_step == 2:
                self.net[0].weight.grad[0, 0] = math.nan

    finding = finding_of(Flaky(), loader())

    assert "did not repeat" in finding.message
    assert finding.where == "net.0"


def test_a_model_that_cannot_be_copied_still_has_its_input_named():
    model, (x, y) = Classifier(), blobs(96)
    model.lock = threading.Lock()
    x[20] = math.nan

    finding = finding_of(model, loader(x, y))

    assert finding.evidence["samples"] == [4]
    assert "could not be run again: the model cannot be copied" in finding.message


@pytest.mark.parametrize("has_step", [True, False])
def test_a_plain_loop_names_the_input_and_says_what_it_could_not_do(has_step):
    def step(net, batch):
        return F.cross_entropy(net(batch[0]), batch[1])

    net, (x, y) = mlp(), blobs(96)
    x[20] = math.nan
    optimizer = torch.optim.Adam(net.parameters())
    options = {"step": step if has_step else None, "callbacks": [nnd.NonFiniteGuard(capture=True)]}

    with nnd.watch(net, optimizer, **options) as watcher:
        for batch in watcher.batches(loader(x, y)):
            watcher.loss(step(net, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    (finding,) = nnd.findings(watcher)
    assert finding.evidence["samples"] == [4]
    assert ("could not be run again" in finding.message) != has_step
    assert Capture.load(finding.evidence["capture"]).batches[0][0][0][4].isnan().all()


def test_a_step_that_writes_to_its_weights_is_traced():
    class Clamping(Planted):
        def forward(self, x):
            self.net[0].weight.data.mul_(0.99)
            return self.net(x)

    assert origin(finding_of(Clamping(log_of_zero)))[1] == "log"


def test_a_compiled_layer_is_named_as_the_user_wrote_it():
    model = Planted(log_of_zero)
    model.block = torch.compile(model.block, backend="eager")

    assert finding_of(model).where == "block"


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_copy_can_take_a_step_of_lbfgs(by_hand):
    class ByHand(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            assert isinstance(optimizer, torch.optim.Optimizer)

            def closure():
                optimizer.zero_grad()
                self.manual_backward(loss := F.cross_entropy(self(batch[0]), batch[1]))
                return loss

            optimizer.step(closure)

    def two_steps(fit, batch):
        sandbox = fit.sandbox()
        return sandbox.run(batch, update=True) + sandbox.run(batch, update=True)

    model = (ByHand if by_hand else Classifier)(nn.Linear(8, 3), torch.optim.LBFGS, lr=1)
    before, after = on_first_batch(two_steps, model, loader(), accelerator="cpu")

    assert after < before / 10


def test_the_second_run_leaves_no_trace():
    class Noisy(Planted):
        def forward(self, x):
            return self.net(x + random.random())

    def run(can_be_copied):
        model = Noisy(sqrt_at_zero, optimizer=partial(torch.optim.AdamW, weight_decay=0.1))
        model.lock = None if can_be_copied else threading.Lock()
        guard = nnd.NonFiniteGuard(capture=can_be_copied)
        trainer = fit(model, loader(*flagged()), [guard], accumulate_grad_batches=2)
        assert ("sqrt" in nnd.findings(trainer)[0].message) == can_be_copied
        return training_state(trainer), random_state()

    assert_identical(run(True), run(False))
