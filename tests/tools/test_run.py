"""``nndebug run``, in processes of its own."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.integrations.transformers.test_ranks import torchrun, with_checkout

LIGHTNING = """
import sys, torch, lightning as L

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.other = torch.nn.Linear(4, 1), torch.nn.Identity()
    def training_step(self, x, index):
        return torch.nn.functional.mse_loss(self.other(self.net(x)), x[:, :1])
    def configure_optimizers(self):
        return torch.optim.Adam((self.other if "left-out" in sys.argv else self.net).parameters())

if __name__ == "__main__":
    model = Model()
    if "prefix" in sys.argv:
        saved = {"model." + key: value for key, value in Model().state_dict().items()}
        model.load_state_dict(saved, strict=False)
    if "left-out" in sys.argv:
        model.other = torch.nn.Linear(1, 1)
    strategy = next((name for name in sys.argv if name.startswith("ddp")), "auto")
    L.Trainer(
        accelerator="cpu", strategy=strategy, devices=1 if strategy == "auto" else 2, max_steps=3,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    ).fit(model, torch.utils.data.DataLoader(torch.randn(64, 4), 8))
"""
TRANSFORMERS = """
import os, sys, torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("base")
rows = torch.load("rows.pt", weights_only=True)
if "shifted" in sys.argv:
    for row in rows:
        row["labels"] = row["labels"].roll(-1)
callbacks = []
if "own" in sys.argv:
    import lightning_nndebug as nnd
    callbacks = [nnd.transformers_callback(ignore=["label-shift"])]
args = TrainingArguments("out", use_cpu=True, max_steps=4, learning_rate=3e-3, save_strategy="no")
Trainer(model, args, train_dataset=rows, callbacks=callbacks).train()
if os.environ.get("RANK", "0") == "0":
    model.save_pretrained(sys.argv[1])
"""


def python(*arguments, **variables):
    options = {"capture_output": True, "text": True, "env": with_checkout() | variables}
    return subprocess.run([sys.executable, *arguments], check=False, **options)


def run(*arguments, **variables):
    return python("-m", "lightning_nndebug", "run", *arguments, **variables)


def script(text, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(dedent(text))
    return name


def test_the_script_sees_what_python_would_show_it_and_imports_torch_itself():
    script("ANSWER = 42", "project/beside.py")
    name = script(
        """
        import sys, beside
        print(__name__, __file__, sys.argv[1:], sys.path[0], sys.modules["__main__"].__spec__)
        print(beside.ANSWER, {"torch", "numpy", "transformers"} & set(sys.modules))
        """,
        "project/train.py",
    )
    arguments = "--fail-on", "x", "-m", "--", "-h"

    ours = run(name, *arguments)

    assert (ours.returncode, ours.stdout) == (0, python(name, *arguments).stdout)
    assert "42 set()" in ours.stdout and "nothing was checked" in ours.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('stopped')",
        "def load(): raise ValueError('theirs')\nload()",
        "raise BrokenPipeError",
        "def broken(:",
    ],
)
def test_a_failing_script_keeps_its_status_and_its_message(ending):
    name = script(ending)

    ours, theirs = run("--fail-on", "error", name), python(name)

    assert theirs.returncode != 0
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr)


def test_an_interrupt_ends_it_as_it_would_end_python():
    name = script("raise KeyboardInterrupt")

    assert run(name).returncode == python(name).returncode


def test_a_script_that_checks_nothing_does_not_pass_the_gate():
    name = script("import sys; sys.stdout.close()")

    assert [run(*gate, name).returncode for gate in ((), ("--fail-on", "error"))] == [0, 1]


def test_a_module_is_run_by_its_name():
    script("import sys; print(__name__, __package__, sys.argv[1:])", "project/train.py")

    assert run("-m", "project.train", "a").stdout == "__main__ project ['a']\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "name a script"),
        (("torchrun", "x"), "torchrun is not a file"),
        (("-m", "nil"), "'nil'"),
    ],
)
def test_what_cannot_be_run_is_named(arguments, message):
    done = run(*arguments)

    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gate", "arguments", "rule", "status"),
    [
        ("warning", [], None, 0),
        ("error", ["prefix"], "weights-not-loaded", 0),
        ("warning", ["prefix", "ddp"], "weights-not-loaded", 1),
        ("warning", ["left-out", "ddp_spawn"], "not-in-optimizer", 1),
    ],
)
def test_a_lightning_script_is_watched_and_gated(gate, arguments, rule, status):
    done = run("--fail-on", gate, script(LIGHTNING), *arguments)

    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert (f"[{rule}]" if rule else "no problem found") in done.stdout
    assert Path("nndebug/report.html").exists()


@pytest.fixture
def fine_tune():
    import torch

    from tests.integrations.transformers.support import language_model, sentences

    language_model().save_pretrained("base")
    torch.save(sentences(), "rows.pt")
    return script(TRANSFORMERS)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_transformers_script_is_watched_and_trains_as_it_does_alone(fine_tune):
    python(fine_tune, "alone")

    done = run("--fail-on", "warning", fine_tune, "watched")

    assert done.returncode == 0 and "no problem found in 4 steps" in done.stdout, done.stderr
    assert weights("watched") == weights("alone") != weights("base")


@pytest.mark.slow
def test_the_scripts_own_callback_keeps_its_settings(fine_tune):
    done = run("--fail-on", "warning", fine_tune, "watched", "shifted", "own")

    assert done.returncode == 0 and done.stdout.count("no problem found") == 1, done.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("torchrun")
def test_under_torchrun_the_gate_fails_only_once_the_model_is_saved(fine_tune):
    command = "-m", "lightning_nndebug", "run", "--fail-on", "warning"

    done = torchrun(*command, fine_tune, "watched", "shifted")

    assert done.returncode == 1 and "exit status 1, for --fail-on warning" in done.stderr
    assert "[label-shift]" in done.stdout and done.stdout.count("1 problem found") == 1
    assert weights("watched") != weights("base")


@pytest.mark.slow
def test_using_the_package_patches_nothing_even_with_the_variable_set():
    name = script(
        """
        import torch, transformers.trainer as trainer
        def seen():
            loads = torch.nn.Module.load_state_dict, trainer.PreTrainedModel.from_pretrained
            return [*loads, dict(vars(trainer.Trainer)), list(trainer.DEFAULT_CALLBACKS)]
        before = seen()
        from lightning_nndebug import *
        transformers_callback()
        assert seen() == before
        """
    )

    assert python(name, NNDEBUG="1").returncode == 0


@pytest.mark.slow
def test_without_transformers_only_its_callback_is_missing():
    name = script(
        """
        import sys
        from lightning_nndebug import default_callbacks, transformers_callback
        sys.modules["transformers"] = None
        default_callbacks()
        transformers_callback()
        """
    )

    done = run(name)

    assert done.stderr.endswith("needs transformers: pip install 'transformers[torch]'.\n")
    assert "is not watched" not in done.stderr
