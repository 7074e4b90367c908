"""What a fit prints."""

import re
from io import StringIO
from pathlib import Path

import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from rich.console import Console

import lightning_nndebug as nnd
from lightning_nndebug.output import console
from lightning_nndebug.output.record_reader import read_run
from tests.support import Classifier, blobs, fit, loader


class HeadLeftOut(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:-1].parameters())


def test_a_cause_is_printed_when_found_and_once_more_in_the_summary(capsys):
    fit(HeadLeftOut(), callbacks=nnd.default_callbacks(preflight=False))

    printed = capsys.readouterr().out
    found, summary = printed.split("nndebug: 1 problem found in 32 steps")
    assert found.count("warning [not-in-optimizer] in net.4") == 1 and "Fix:" in found
    assert summary.count("[not-in-optimizer]") == 1
    assert re.search(r"step 1: No optimizer holds 2 .* Fix: Give them", summary)
    assert Path(re.search(r"Report: (.*)", summary)[1]).is_file()


def test_a_healthy_fit_prints_two_lines_and_claims_no_more_than_it_checked(capsys):
    fit(Classifier(), None, nnd.default_callbacks(), max_steps=60, gradient_clip_val=0.1)

    first, second = capsys.readouterr().out.splitlines()
    unchecked = list(read_run(".").end.not_checked)
    assert first.startswith("nndebug: no problem found in 60 steps. No rule can know if a formula")
    assert second == (
        f"  Not checked: {unchecked[0]}, {unchecked[1]} and {len(unchecked) - 2} more. "
        f"Report: {Path('nndebug/report.html').absolute()}"
    )


def test_skipped_steps_are_told_also_where_no_rule_does(capsys):
    x, y = blobs()
    x[40] = torch.nan

    fit(Classifier(), loader(x, y), [nnd.NonFiniteGuard(ignore=["non-finite"])], max_steps=4)

    assert "\n  Steps skipped: 1.\n" in capsys.readouterr().out


def test_without_a_report_the_whole_summary_is_printed(capsys):
    Path("file").touch()

    fit(Classifier(), None, [nnd.WeightDeltaCheck()], max_steps=3, default_root_dir="file/logs")

    assert "6 of 6 tensors changed" in capsys.readouterr().out


def test_a_finding_does_not_run_into_the_progress_bar(capsys):
    callbacks = [*nnd.default_callbacks(preflight=False), TQDMProgressBar()]
    fit(HeadLeftOut(), callbacks=callbacks, enable_progress_bar=True)

    printed = capsys.readouterr().out
    assert "Epoch 0" in printed
    assert set(re.findall(r"(.?)nndebug: ", printed)) <= {"\r", ""}


def test_a_terminal_gets_lines_that_break_between_words(monkeypatch):
    screen = Console(file=StringIO(), force_terminal=True, color_system=None, width=40)
    monkeypatch.setattr(console, "get_console", lambda: screen)
    words, path = "weights-frozen " * 9, "/long" * 20

    console.say(words, [words, f"saved in {path}"])

    lines = screen.file.getvalue().splitlines()
    assert " ".join(lines).split() == f"nndebug: {words * 2} saved in {path}".split()
    assert all(len(line) <= 40 for line in lines if path not in line)


def test_a_pipe_gets_whole_lines_and_no_control_characters(capsys):
    console.say("[red]a\x1b[2J", ["word " * 50 + "end"])

    assert capsys.readouterr().out == "nndebug: [red]a\\x1b[2J\n  " + "word " * 50 + "end\n"
