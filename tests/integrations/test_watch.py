"""``watch`` in a plain loop: what it measures, what it skips, and what it leaves alone."""

import copy
import math
from contextlib import suppress
from itertools import cycle, islice

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter

import lightning_nndebug as nnd
from tests.support import (
    assert_identical,
    blobs,
    events,
    loader,
    mlp,
    random_state,
    rules,
    scalars,
    suite_in_full,
)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def batches(count, spoil=(), factor=math.nan):
    x, y = blobs(16 * count)
    found = list(zip(x.split(16), y.split(16), strict=True))
    return [(x * factor if i in spoil else x, y) for i, (x, y) in enumerate(found)]


def state(model, *others):
    return copy.deepcopy([dict(model.state_dict()), *(other.state_dict() for other in others)])


def norm_of(model):
    return math.hypot(*(p.grad.double().norm() for p in model.parameters()))


def logged(tag):
    return [value for _, value in scalars(".")[f"nndebug/{tag}"]]


def steps_of(watcher, index=0):
    return list(watcher._monitor.run.tracks[index].recent)


class Unwatched:
    batches = validation = batch = loss = staticmethod(lambda value: value)


def train(model, optimizer, data, watcher=Unwatched, every=1, clip=None, scheduler=None):
    """Returns each step's norm before clipping."""
    norms = []
    for index, batch in enumerate(watcher.batches(data)):
        (watcher.loss(loss_of(model, batch)) / every).backward()
        if (index + 1) % every == 0 or index + 1 == len(data):
            norms.append(norm_of(model))
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return norms


def make(kind=torch.optim.Adam, net=None, **options):
    model = mlp() if net is None else net
    return model, kind(model.parameters(), **{"lr": 1e-2, **options})


def evaluate(model, data, watcher=Unwatched):
    model.eval()
    with torch.no_grad():
        for batch in watcher.validation(data):
            watcher.loss(loss_of(model, batch))
    model.train()


def test_watching_changes_nothing_and_a_healthy_loop_is_silent():
    def run(watched):
        model, optimizer = make()
        L.seed_everything(0, verbose=False)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
        watcher = Unwatched
        if watched:
            watcher = nnd.watch(
                model, optimizer, scheduler=scheduler, step=loss_of, callbacks=suite_in_full()
            )
        data = loader(shuffle=True)
        for _ in range(10):
            train(model, optimizer, data, watcher, every=3, clip=1.0, scheduler=scheduler)
            evaluate(model, loader(*blobs(64, seed=1)), watcher)
        return [state(model, optimizer), random_state()], watched and watcher.close()

    (expected, _), (found, summary) = run(False), run(True)

    assert_identical(found, expected)
    assert summary.alarms == []
    assert summary.steps == 60
    wanted = {"cannot-overfit", "batch-mixing", "dead-units", "input-scale", "overfitting"}
    assert wanted <= set(summary.checked)


def test_logs_the_norm_before_clipping_of_every_window_and_of_the_short_last_one():
    model, optimizer = make()
    with nnd.watch(model, optimizer, log_every_n_steps=4) as watcher:
        norms = train(model, optimizer, batches(29), watcher, every=3, clip=0.01)

    windows = [norms[:4], norms[4:8], norms[8:]]
    assert min(norms) > 0.1
    assert logged("grad_norm_max") == pytest.approx([max(w) for w in windows], rel=1e-5)
    assert logged("grad_norm_last") == pytest.approx([w[-1] for w in windows], rel=1e-5)
    assert scalars(".")["nndebug/grad_norm_count"] == [(3, 4), (7, 4), (9, 2)]
    assert [step.full for step in steps_of(watcher)] == [True] * 9 + [False]
    assert logged("grad_norm_clipped")[-1] == pytest.approx(0.01, rel=1e-4)
    assert "nndebug/summary/text_summary" in events(".")


@pytest.mark.parametrize("style", ["before", "divided", "multiplied", "in place"])
def test_the_loss_is_the_true_one_wherever_the_loop_divides_it(style):
    model, optimizer = make()
    losses = []
    with nnd.watch(model, optimizer) as watcher:
        for index, batch in enumerate(watcher.batches(batches(14))):
            loss = loss_of(model, batch)
            losses.append(loss.item())
            if style == "before":
                loss = watcher.loss(loss) / 4
            elif style == "in place":
                watcher.loss(loss)
                loss /= 4
            else:
                loss = watcher.loss(loss / 4 if style == "divided" else loss * 0.25)
            loss.backward()
            if index % 4 == 3 or index == 13:
                optimizer.step()
                optimizer.zero_grad()

    means = [torch.tensor(losses[i : i + 4]).mean().item() for i in range(0, 14, 4)]
    assert [step.loss for step in steps_of(watcher)] == pytest.approx(means, rel=1e-5)


@pytest.mark.parametrize("gives_batches", [True, False])
def test_a_nan_window_is_skipped_as_if_it_had_never_been(gives_batches):
    data = batches(24, spoil=[14])
    expected = make(net=mlp(dropout=0))
    train(*expected, data[:14] + data[16:], every=2)
    model, optimizer = make(net=mlp(dropout=0))

    with nnd.watch(model, optimizer) as watcher:
        if not gives_batches:
            watcher.batches = Unwatched.batches
        train(model, optimizer, data, watcher, every=2, clip=1e9)

    assert_identical(state(model, optimizer), state(*expected))
    assert rules(watcher) == ["non-finite"]
    assert logged("skipped_steps") == [1]


def test_an_evaluation_right_after_a_skip_sees_clean_statistics():
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        for index, batch in enumerate(watcher.batches(batches(4, spoil=[2]))):
            watcher.loss(loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert watcher.skipped == (index == 2)
            assert model[1].running_mean.isfinite().all()


def test_a_spike_is_skipped_although_the_loop_clips_it():
    data = batches(50, spoil=[40], factor=1e4)
    expected = make(net=mlp(False, 0))
    train(*expected, data[:40] + data[41:], clip=1.0)
    model, optimizer = make(net=mlp(False, 0))

    with nnd.watch(model, optimizer, callbacks=[nnd.GradSpikeGuard()]) as watcher:
        train(model, optimizer, data, watcher, clip=1.0)

    assert_identical(state(model, optimizer), state(*expected))


@pytest.mark.parametrize("after_backward", [False, True])
def test_a_window_that_the_loop_drops_itself_does_not_cost_the_next_one(after_backward):
    model, optimizer = make(net=mlp(norm=False))
    with nnd.watch(model, optimizer) as watcher:
        for batch in watcher.batches(batches(6, spoil=[2])):
            loss = watcher.loss(loss_of(model, batch))
            if loss.isfinite() or after_backward:
                loss.backward()
            if loss.isfinite():
                optimizer.step()
            model.zero_grad()

    assert [step.outcome for step in steps_of(watcher)] == ["applied"] * 5


def test_lasting_nans_raise_name_their_origin_and_leave_no_hook():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    model, optimizer = make(net=nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 3)))
    guard = nnd.NonFiniteGuard(action="raise")
    watcher = nnd.watch(model, optimizer, step=loss_of, callbacks=guard)
    with pytest.raises(nnd.NonFiniteError, match="sqrt"), watcher:
        train(model, optimizer, batches(5), watcher)

    assert nnd.findings(watcher)[0].where == "1"
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("ending", ["end", "break", "error", "never started"])
def test_no_hook_is_left_behind(ending):
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu")
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    step, attributes = optimizer.step, set(vars(scaler))

    def run():
        with nnd.watch(model, optimizer, scaler=scaler) as watcher:
            for batch in [] if ending == "never started" else watcher.batches(batches(2)):
                loss = loss_of(model, batch)
                if ending == "break":
                    break
                if ending == "error":
                    raise KeyError
                scaler.scale(watcher.loss(loss)).backward()
                scaler.step(optimizer)
                scaler.update()
        assert watcher.close() is watcher.summary

    with suppress(KeyError):
        run()

    assert optimizer.step is step
    assert set(vars(scaler)) == attributes
    assert not torch.overrides._get_current_function_mode_stack()
    assert not module_hooks._global_forward_hooks and not module_hooks._global_forward_pre_hooks
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p._backward_hooks for p in model.parameters())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("made_first", [True, False])
def test_a_scheduler_works_whenever_it_is_made_and_its_rate_is_logged(made_first):
    model, optimizer = make()
    scheduler = made_first and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with nnd.watch(model, optimizer, log_every_n_steps=1) as watcher:
        scheduler = scheduler or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, batches(3, spoil=[0]), watcher, scheduler=scheduler)
    before = state(model)
    train(model, optimizer, batches(1), scheduler=scheduler)

    assert logged("learning_rate") == pytest.approx([1e-2, 5e-3, 2.5e-3])
    assert "scheduler=" in watcher.summary.not_checked["lr-schedule"]
    assert not torch.equal(before[0]["0.weight"], model[0].weight)


def test_a_closure_is_measured_at_its_first_evaluation_and_can_be_skipped():
    def run(data, watched):
        model, optimizer = make(torch.optim.LBFGS, mlp(False, 0), lr=0.1, max_iter=3)
        watcher, firsts = nnd.watch(model, optimizer) if watched else Unwatched, []
        for batch in watcher.batches(data):
            norms = []

            def closure(batch=batch, norms=norms):
                optimizer.zero_grad()
                loss = watcher.loss(loss_of(model, batch))
                loss.backward()
                norms.append(norm_of(model))
                return loss

            optimizer.step(closure)
            firsts.append(norms[0])
        if watched:
            watcher.close()
            assert [s.norm for s in steps_of(watcher)] == pytest.approx(firsts, 1e-5, nan_ok=True)
        return state(model, optimizer)

    data = batches(4, spoil=[2])
    assert_identical(run(data, True), run(data[:2] + data[3:], False))


def test_two_optimizers_with_a_loss_each():
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    parts = {"generator": generator, "critic": critic}
    optimizers = {name: torch.optim.Adam(part.parameters(), 1e-3) for name, part in parts.items()}
    expected = {name: [] for name in parts}

    with nnd.watch(parts, list(optimizers.values()), log_every_n_steps=1) as watcher:

        def update(name, loss):
            optimizers[name].zero_grad()
            watcher.loss(loss).backward()
            expected[name] += [loss.item(), norm_of(parts[name])]
            optimizers[name].step()

        for real, _ in watcher.batches(batches(12)):
            fake = generator(torch.randn(16, 4))
            update("critic", (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean())
            update("generator", F.softplus(-critic(fake)).mean())

    for index, name in enumerate(parts):
        found = [value for step in steps_of(watcher, index) for value in (step.loss, step.norm)]
        assert found == pytest.approx(expected[name], rel=1e-5)
    assert watcher.step == 12
    assert rules(watcher) == []
    assert "nndebug_grad_norm/critic.0.weight" in scalars(".")


def test_two_optimizers_on_one_loss_pass_the_preflight_and_skip_together():
    model = mlp()
    optimizers = [torch.optim.Adam(part.parameters(), 1e-2) for part in (model[:2], model[2:])]
    with nnd.watch(model, optimizers, step=loss_of, callbacks=suite_in_full()) as watcher:
        for batch in watcher.batches(batches(8, spoil=[5])):
            watcher.loss(loss_of(model, batch)).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    assert rules(watcher) == ["non-finite"]
    assert [o.state_dict()["state"][0]["step"] for o in optimizers] == [7, 7]
    assert any("Pre-flight: pass" in note for note in watcher.summary.notes)


def test_evaluations_inside_the_loop_are_not_taken_for_training():
    def run(evaluates):
        model, optimizer = make()
        with nnd.watch(model, optimizer, log_dir=f"{evaluates}", log_every_n_steps=1) as watcher:
            for batch in watcher.batches(batches(12)):
                if evaluates:
                    evaluate(model, batches(1, spoil=[0], factor=1e3))
                model.train()
                watcher.loss(loss_of(model, batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
                model.train(not evaluates)
        assert rules(watcher) == []
        return scalars(f"{evaluates}")

    assert run(True) == run(False)


def dead_relu():
    net = mlp(norm=False)
    nn.init.constant_(net[0].bias[:28], -50)
    return net


def double_softmax():
    return nn.Sequential(*mlp(), nn.Softmax(1))


@pytest.mark.parametrize("gives", ["batches", "batch", "nothing"])
@pytest.mark.parametrize(
    ("build", "scale", "rule", "where"),
    [
        (dead_relu, 1, "dead-units", "2"),
        (double_softmax, 1, "double-softmax", "5"),
        (lambda: mlp(norm=False), 255, "input-scale", "0"),
        (lambda: mlp().eval(), 1, "eval-mode", None),
    ],
)
def test_planted_faults_are_named(gives, build, scale, rule, where):
    model, optimizer = make(net=build())
    data = batches(40, spoil=range(40), factor=scale)
    with nnd.watch(model, optimizer) as watcher:
        for batch in watcher.batches(data) if gives == "batches" else data:
            batch = watcher.batch(batch) if gives == "batch" else batch
            watcher.loss(loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert (watcher.findings[0].rule, watcher.findings[0].where) == (rule, where)


def test_a_step_function_may_call_the_watcher_itself():
    def step(model, batch):
        return watcher.loss(loss_of(model, watcher.batch(batch)))

    model, optimizer = make()
    losses = []
    with nnd.watch(model, optimizer, step=step, callbacks=suite_in_full()) as watcher:
        for batch in batches(4):
            loss = step(model, batch)
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()

    assert [step.loss for step in steps_of(watcher)] == pytest.approx(losses)
    assert "cannot-overfit" in watcher.summary.checked


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_norm_is_whole_under_activation_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1:], self[0](x), use_reentrant=reentrant)

        def __getitem__(self, index):
            return nn.Sequential(*self)[index]

    model, optimizer = make(net=Checkpointed(*mlp(norm=False)))
    with nnd.watch(model, optimizer) as watcher:
        norms = train(model, optimizer, batches(12), watcher, clip=0.01)

    assert [step.norm for step in steps_of(watcher)] == pytest.approx(norms, rel=1e-5)
    assert rules(watcher) == []


def test_a_loader_that_is_cycled_still_counts_every_step():
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        for batch in islice(cycle(watcher.batches(batches(3))), 11):
            watcher.loss(loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        train(model, optimizer, batches(2), watcher)

    assert [step.step for step in steps_of(watcher)] == list(range(13))


@pytest.mark.parametrize(("per_pass", "expected"), [(4, []), (1, ["repeated-batch"])])
def test_a_pass_that_is_left_early_is_an_epoch_unless_it_is_one_batch(per_pass, expected):
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        for _ in range(12):
            for batch in islice(watcher.batches(loader()), per_pass):
                watcher.loss(loss_of(model, batch)).backward()
                optimizer.step()
                optimizer.zero_grad()

    assert rules(watcher) == expected


def test_a_scheduler_that_is_never_stepped_is_named():
    model, optimizer = make()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    with nnd.watch(model, optimizer, scheduler=scheduler) as watcher:
        for _ in range(4):
            train(model, optimizer, loader(), watcher)

    assert rules(watcher) == ["lr-schedule"]


def test_a_missing_zero_grad_is_named_first():
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        for batch in watcher.batches(batches(20)):
            watcher.loss(loss_of(model, batch)).backward()
            optimizer.step()

    assert rules(watcher) == ["gradients-not-zeroed"]


def test_with_one_added_line_it_still_guards_and_lists_what_it_could_not_check():
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        norms = train(model, optimizer, batches(6, spoil=[3]))

    unchecked = watcher.summary.not_checked
    assert [step.norm for step in steps_of(watcher)] == pytest.approx(norms, 1e-5, nan_ok=True)
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert "watcher.loss" in unchecked["loss-diverges"]
    assert "watcher.batches" in unchecked["repeated-batch"]
    assert "6 steps were measured after any clipping" in watcher.summary.notes[-1]
    assert "no loss" in unchecked["cannot-overfit"]


def test_a_resumed_loop_goes_on_counting_and_keeps_its_baseline():
    model, optimizer = make(net=mlp(norm=False))
    with nnd.watch(model, optimizer, callbacks=nnd.GradSpikeGuard()) as watcher:
        train(model, optimizer, batches(40), watcher)
        torch.save(watcher.state_dict(), "state.pt")

    with nnd.watch(model, optimizer, callbacks=nnd.GradSpikeGuard()) as watcher:
        watcher.load_state_dict(torch.load("state.pt", weights_only=True))
        train(model, optimizer, batches(1, spoil=[0], factor=1e4), watcher)

    assert (watcher.step, watcher.skipped) == (41, True)


def test_writes_to_the_users_own_writer_and_logger(tmp_path):
    model, optimizer = make()
    table = L.fabric.loggers.CSVLogger("table")
    with SummaryWriter("mine") as writer:
        with nnd.watch(model, optimizer, logger=[writer, table]) as watcher:
            train(model, optimizer, batches(3), watcher)
        table.save()

    assert scalars("mine")["nndebug/grad_norm_count"] == [(2, 3)]
    assert "nndebug/grad_norm_max" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert (tmp_path / "mine" / "nndebug").is_dir()
    assert not (tmp_path / "lightning_logs").exists()


def test_a_logger_that_overrides_log_metrics_is_called():
    class Forwarding(L.fabric.loggers.TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            forwarded.update(metrics)

    forwarded = {}
    model, optimizer = make()
    with nnd.watch(model, optimizer, logger=Forwarding("mine")) as watcher:
        train(model, optimizer, batches(3), watcher)

    assert forwarded["nndebug/grad_norm_count"] == 3


def test_the_wrapped_loader_keeps_its_length_and_attributes():
    data = loader()
    with nnd.watch(*make()) as watcher:
        wrapped = watcher.batches(data)
        assert (len(wrapped), wrapped.sampler) == (16, data.sampler)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "net"}, "model must be"),
        ({"optimizer": []}, "must not be empty"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"scaler": 1024}, "scaler must be"),
        ({"scheduler": "cosine"}, "scheduler must be"),
        ({"step": 3}, "step must be"),
        ({"callbacks": [L.Callback()]}, "callbacks must be"),
        ({"logger": "runs"}, "logger must be"),
        ({"log_every_n_steps": -1}, "log_every_n_steps"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model, optimizer = make()
    with pytest.raises((TypeError, ValueError), match=message):
        nnd.watch(**{"model": model, "optimizer": optimizer, **change})
    assert "step" not in vars(optimizer)


def test_misuse_of_a_watcher_is_named():
    model, optimizer = make()
    with nnd.watch(model, optimizer) as watcher:
        with pytest.raises(ValueError, match="watched already"):
            nnd.watch(model, optimizer)
        with pytest.raises(TypeError, match="loss tensor"):
            watcher.loss(0.5)
    with pytest.raises(ValueError, match="closed"):
        train(model, optimizer, batches(1), watcher)
