"""By default no file holds a value of the data or a hyperparameter."""

import math
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.errors import describe, why_not
from lightning_nndebug.output.redaction import redacted_text
from tests.support import Classifier, blobs, events, fit, loader, make_trainer, mlp, told

ACCOUNT = 7654321.0


@pytest.fixture(autouse=True)
def temporary_files_are_searched_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def files_with(*secrets):
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert any(file.name == "report.html" for file in files)
    return [str(file) for file in files if any(s in file.read_bytes() for s in secrets)]


class Private(Classifier):
    def __init__(self, token):
        super().__init__(nn.Sequential(PassThrough(), mlp()))
        self.save_hyperparameters(logger=False)


class PassThrough(nn.Module):
    def forward(self, x):
        return x.clone()


def test_a_fit_with_findings_writes_no_value_of_the_data_and_no_hyperparameter():
    x, y = blobs(96)
    x[::16, 2] = ACCOUNT
    x[70, 0] = math.nan
    loggers = [TensorBoardLogger("logs"), CSVLogger("csv")]

    trainer = fit(
        Private("a-private-token"),
        loader(x, y),
        [*nnd.default_callbacks(preflight=False), nnd.GradSpikeGuard()],
        logger=loggers,
        log_every_n_steps=1,
    )

    assert told(trainer, "input-scale") and told(trainer, "non-finite")
    spellings = b"7654321", struct.pack("<f", ACCOUNT), struct.pack("<d", ACCOUNT)
    assert files_with(*spellings, x[65].numpy().tobytes(), b"a-private-token") == []
    tags = events("logs").keys()
    assert {"nndebug_activation_std/net.0", "nndebug_activation_max/net.1.0"} <= tags
    assert "nndebug_activations/net.1.0" in tags and "nndebug_activations/net.0" not in tags


class BadRow(Exception):
    pass


@pytest.mark.parametrize("kind", [ValueError, BadRow])
def test_the_message_of_an_exception_goes_to_the_console_only(kind, capsys):
    class Fails(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise kind("cannot read Jane Doe")
            return super().training_step(batch, batch_idx)

    trainer = make_trainer([nnd.GradNormAggregator()], logger=TensorBoardLogger("logs"))
    with pytest.raises(kind):
        trainer.fit(Fails(), loader())

    assert "Jane Doe" in capsys.readouterr().out
    assert files_with(b"Jane") == []
    assert main(["report", trainer.log_dir, "--json"]) == 0
    assert f'"error": "{kind.__name__}"' in capsys.readouterr().out


def test_an_exception_in_the_second_run_of_a_bad_step_is_not_quoted():
    class FailsTheSecondTime(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx in seen:
                raise BadRow(f"seen before: {ACCOUNT}")
            seen_file.write_text(str(batch_idx))
            return super().training_step(batch, batch_idx) * (math.nan if batch_idx == 2 else 1)

    class Seen:
        def __contains__(self, index):
            return seen_file.exists() and seen_file.read_text() == str(index)

    seen, seen_file = Seen(), Path("seen")
    trainer = fit(
        FailsTheSecondTime(),
        callbacks=[nnd.NonFiniteGuard()],
        logger=TensorBoardLogger("logs"),
        max_steps=4,
    )

    assert "BadRow: seen before: 7654321" in nnd.findings(trainer)[0].message
    assert files_with(b"7654321") == []
    assert files_with(b"raised BadRow")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (why_not(KeyError("Jane")), "the copy of the model raised KeyError"),
        (f"an internal error ({describe(BadRow('a (b)'))})", "an internal error (BadRow)"),
        (
            f"It cannot be sent: {describe(TypeError(torch.ones(2)))}.",
            "It cannot be sent: TypeError.",
        ),
        ("Likely cause: the log of zero.", "Likely cause: the log of zero."),
        (
            "raised NonFiniteError: [non-finite] step 3",
            "raised NonFiniteError: [non-finite] step 3",
        ),
    ],
)
def test_only_what_others_raised_is_cut(text, expected):
    assert redacted_text(text) == expected
