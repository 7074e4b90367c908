"""The run record: what a fit writes, and what the reader makes of it."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lightning_nndebug as nnd
from lightning_nndebug.checks.causes import RULES
from lightning_nndebug.cli import main
from lightning_nndebug.core.facts import Facts
from lightning_nndebug.core.publisher import Publisher
from lightning_nndebug.core.reporter import Reporter
from lightning_nndebug.core.run import Run, Step, Track
from lightning_nndebug.core.sink import Sample, Sink
from lightning_nndebug.errors import InputError
from lightning_nndebug.finding import Finding, Summary
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.report.page import to_html
from lightning_nndebug.output.run_record import RecordSink
from tests.support import ROOT, Classifier, fit

RECORD = Path("nndebug/record-0001.jsonl")


class Noting(Classifier):
    """Keeps its own account of each step."""

    def on_train_start(self):
        self.losses, self.norms = [], []

    def on_before_backward(self, loss):
        self.losses.append(loss.item())

    def on_after_backward(self):
        self.norms.append(torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item())


def short_fit(steps=3, **options):
    return fit(Classifier(), callbacks=[nnd.GradNormAggregator()], max_steps=steps, **options)


def test_every_step_is_recorded_to_the_last():
    model = Noting()
    fit(model, callbacks=[nnd.GradNormAggregator()], max_steps=163)

    steps = read_run(".").steps[0]

    assert list(steps) == list(range(163))
    assert [step.loss for step in steps.values()] == pytest.approx(model.losses)
    assert [step.norm for step in steps.values()] == pytest.approx(model.norms, rel=1e-5)
    assert {step.rate for step in steps.values()} == {1e-2}


def test_a_skipped_step_is_recorded_as_such():
    class Poisoned(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if batch_idx == 4 else 1)

    fit(Poisoned(), callbacks=[nnd.NonFiniteGuard()], max_steps=7)

    steps = read_run(".").steps[0]

    assert [n for n, step in steps.items() if step.outcome == "non-finite"] == [4]
    assert [n for n, step in steps.items() if math.isnan(step.loss)] == [4]


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_nan_and_both_infinities_come_back_from_valid_json(capsys):
    odd = [math.nan, math.inf, -math.inf, 0.1]
    evidence = {"odd": odd, "by_rank": {0: np.float32("inf")}, "by_layer": {"float": "dead"}}
    finding = Finding(rule="non-finite", message="", fix="", evidence=evidence)
    sink = RecordSink(Path("nndebug"), {})
    sink.facts = Facts()
    layers = {"weight_scale": (list("abcd"), np.array(odd, np.float32))}
    sink.record(Sample(0, scalars=dict(zip("abcd", odd, strict=True)), layers=layers))
    sink.finish(Summary(1, 0, [finding], [], {}, []))

    run = read_run(".")

    (line,) = [x for x in map(strictly, RECORD.read_text().splitlines()) if x["kind"] == "sample"]
    spelt = [{"float": "nan"}, {"float": "inf"}, {"float": "-inf"}, 0.1]
    assert line["layers"]["weight_scale"] == spelt
    (sample,) = run.samples
    assert repr(sample.layers["weight_scale"][1].tolist()) == repr(odd)
    assert repr(list(sample.scalars.values())) == repr(odd)
    assert repr(run.end.findings[0].evidence) == repr({**evidence, "by_rank": {"0": math.inf}})
    assert main(["report", ".", "--json"]) == 0
    report = strictly(capsys.readouterr().out)
    assert report["findings"][0]["evidence"]["odd"] == [None, None, None, 0.1]


@pytest.mark.parametrize("count", [127, 129, 300])
def test_the_samples_read_for_a_report_give_the_same_page_as_all(count):
    sink = RecordSink(Path("nndebug"), {})
    sink.facts = Facts()
    for step in range(count):
        topic = "activation_std" if step % 50 == 7 else "grad_norm"
        sink.record(Sample(step, layers={topic: (["a", "b"], np.array([1.0, step]))}))
    sink.finish(Summary(count, count - 1, [], [], {}, []))

    few = read_run(".", for_report=True)

    assert len(few.samples) <= 70
    assert to_html(few) == to_html(read_run("."))


def test_a_resumed_fit_gets_a_record_of_its_own():
    short_fit(16).save_checkpoint("saved.ckpt")
    first = RECORD.read_bytes()

    short_fit(20, ckpt_path="saved.ckpt")

    assert RECORD.read_bytes() == first
    assert list(read_run(RECORD).steps[0]) == list(range(16))
    for folder in (".", "nndebug"):
        assert list(read_run(folder).steps[0]) == [16, 17, 18, 19]


def test_the_latest_fit_is_found_after_an_earlier_record_was_deleted():
    short_fit(2)
    short_fit(3)
    RECORD.unlink()
    short_fit(4)

    assert read_run(".").summary.steps == 4


KILLED = """
import os, signal
import torch
import lightning_nndebug as nnd
from tests.support import Classifier, fit

class Killed(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:-1].parameters())

    def on_train_batch_start(self, *args):
        if self.global_step == 45:
            os.kill(os.getpid(), signal.SIGKILL)

fit(Killed(), callbacks=nnd.default_callbacks(preflight=False), max_steps=100)
"""


@pytest.mark.slow
def test_a_killed_fit_keeps_its_findings_and_never_passes(capsys):
    child = subprocess.run(
        [sys.executable, "-c", KILLED], env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    assert child.returncode == -signal.SIGKILL

    assert main(["report", ".", "--json", "--fail-on", "error"]) == 1

    report = json.loads(capsys.readouterr().out)
    assert [finding["rule"] for finding in report["findings"]] == ["not-in-optimizer"]
    assert (report["completed"], report["last_step"]) == (False, 39)
    assert "passed" not in {rung["state"] for rung in report["ladder"]}
    assert main(["report", "."]) == 0
    assert "killed or is still running" in Path("nndebug/report.html").read_text()


def test_a_record_cut_anywhere_reads_as_unfinished():
    short_fit()
    whole = RECORD.read_bytes()

    for length in range(whole.index(b"\n"), len(whole) - 1, 23):
        RECORD.write_bytes(whole[:length])
        run = read_run(".")
        assert run.end is None
        assert not run.summary.checked


def test_a_record_that_an_editor_saved_reads_the_same():
    short_fit()
    Path("saved").write_bytes(b"\xef\xbb\xbf" + RECORD.read_bytes().replace(b"\n", b"\r\n\r\n"))

    assert read_run("saved").summary == read_run(RECORD).summary
    assert read_run("saved").steps == read_run(RECORD).steps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b'"version":2', b'"version":3'), "version 3.*upgrade"),
        (lambda data: b"", "is empty"),
        (lambda data: b"\x80\x04PK" * 99, "not a run record"),
        (lambda data: b'{"kind": "other", "version": 1}\n', "not a run record"),
        (lambda data: b"[1, 2]\n", "not a run record"),
        (lambda data: data.replace(b'"loss":[', b'"loss":["x",'), r"damaged at line \d"),
        (lambda data: data.replace(b'"names":[', b'"names":["x",'), "damaged"),
        (lambda data: data.replace(b'"kind":"steps"', b'"kind":"Steps"'), "damaged"),
        (lambda data: b"[" * 100_000, "not a run record"),
        (lambda data: data.replace(b'"step":[0', b'"step":[{"float":"inf"}'), "damaged"),
        (lambda data: data + data, "damaged"),
    ],
)
def test_an_unusable_file_gets_one_line(change, message):
    short_fit(1)
    RECORD.write_bytes(change(RECORD.read_bytes()))

    with pytest.raises(InputError, match=message) as raised:
        read_run(".")
    assert "\n" not in str(raised.value)


def test_a_wrong_path_is_named_with_the_run_that_may_be_meant():
    with pytest.raises(InputError, match="cannot read nowhere: No such file"):
        read_run("nowhere")
    with pytest.raises(InputError, match="holds no run record"):
        read_run(".")
    short_fit(default_root_dir="logs/version_0")
    with pytest.raises(InputError, match=r"latest run in it is logs.version_0"):
        read_run("logs")


def test_a_long_run_stays_within_the_stated_size():
    course, steps = Run(), 160_000
    course.tracks.append(track := Track())
    reporter = Reporter(Facts(course), RULES, [RecordSink(Path("nndebug"), {})])
    reporter.each(Sink.begin)
    sampler = SimpleNamespace(shown=[None], members=[], show=lambda step, probes: Sample(step))
    publisher = Publisher(SimpleNamespace(run=course, log_every_n_steps=0), sampler, reporter)
    for step in range(steps):
        course.step = course.age = step
        track.add(Step(step, 1 / 3, 1 / 7, 1e-3 / 3))
        if step % 50 == 49:
            publisher.note_sample()
    reporter.each(Sink.finish, Summary(steps, steps - 1, [], [], {}, []))

    run = read_run(".")

    assert len(run.samples) <= 122 + 51 * math.log2(steps / 5000)
    assert RECORD.stat().st_size <= 4000 * len(run.samples)
    assert set(run.steps[0]) >= {*range(5000), *range(steps - 250, steps)}


def test_a_folder_that_cannot_be_written_does_not_end_the_fit(capsys):
    Path("nndebug").write_text("a file in the way")

    assert short_fit().global_step == 3
    printed = capsys.readouterr().out
    assert printed.count("failed and is now off") == 1
    assert "report.html" not in printed
