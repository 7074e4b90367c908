"""``report.html`` and ``nndebug report``."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from html import unescape
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_nndebug as nnd
from lightning_nndebug.cli import main
from lightning_nndebug.output.record_reader import read_run
from lightning_nndebug.output.report.figures import Figures
from lightning_nndebug.output.report.page import to_html
from tests.support import Classifier, assert_identical, blobs, fit, loader, random_state

HOSTILE = "<img src=x onerror=alert(1)>|*b*\x1b[2J"
BROWSER = shutil.which("chromium")


class HeadLeftOut(Classifier):
    def __init__(self):
        torch.manual_seed(0)
        layers = {"body": nn.Linear(8, 32), "relu": nn.ReLU(), HOSTILE: nn.Linear(32, 3)}
        super().__init__(nn.Sequential(OrderedDict(layers)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.body.parameters(), 1e-2)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    fit(Classifier(), callbacks=nnd.default_callbacks(), max_steps=40, default_root_dir=folder)
    return folder


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    callbacks = nnd.default_callbacks(preflight=False)
    fit(HeadLeftOut(), callbacks=callbacks, max_steps=40, default_root_dir=folder)
    return folder


def page(folder):
    return (Path(folder) / "nndebug/report.html").read_text(encoding="utf-8")


def command(capsys, *arguments):
    capsys.readouterr()
    return main(["report", *map(str, arguments)]), capsys.readouterr().out


def ladder(capsys, folder):
    rungs = json.loads(command(capsys, folder, "--json")[1])["ladder"]
    return {rung["name"]: rung["state"] for rung in rungs}


def test_a_healthy_fit_passes_every_rung(healthy, capsys):
    assert "<h1>No problem found in 40 steps</h1>" in page(healthy)
    assert {n for n, state in ladder(capsys, healthy).items() if state != "passed"} == {
        "overfit test"  # It was not needed.
    }
    assert command(capsys, healthy, "--fail-on", "warning")[0] == 0


def test_a_fault_fails_its_rung_and_what_did_not_run_is_not_checked(faulty, capsys):
    states = ladder(capsys, faulty)

    assert (states["optimizer"], states["loss"]) == ("failed", "passed")
    assert states["overfit test"] == "not checked"
    assert command(capsys, faulty)[0] == 0
    assert command(capsys, faulty, "--fail-on", "warning")[0] == 1


def test_the_banner_says_what_was_seen_before_the_fix_and_what_no_rule_knows(healthy, faulty):
    good, bad = (re.search("<header.*</header>", page(run), re.S)[0] for run in (healthy, faulty))

    assert bad.index("No optimizer holds") < bad.index("Give them to the optimizer")
    assert "No rule can know if a formula, sign, constant or label" in good


def unchecked(capsys, run):
    rungs = json.loads(command(capsys, run, "--json")[1])["ladder"]
    return {rule: why for rung in rungs for rule, why in rung["not_checked"].items()}


def test_the_ladder_lists_what_was_left_out_and_not_what_cannot_apply(healthy, faulty, capsys):
    lines = (healthy / "nndebug/record-0001.jsonl").read_text().splitlines(keepends=True)
    Path("killed.jsonl").write_text("".join(lines[:-1]))

    assert unchecked(capsys, faulty)["cannot-overfit"] == "not among this fit's checks"
    assert "among this fit" not in page(healthy)
    for run in (faulty, "killed.jsonl"):
        assert not {"rank-data", "scaler-not-updated"} & unchecked(capsys, run).keys()


def test_on_several_ranks_the_ladder_misses_their_rules(faulty, capsys):
    record = (faulty / "nndebug/record-0001.jsonl").read_text(encoding="utf-8")
    Path("two.jsonl").write_text(record.replace('"world_size":1', '"world_size":2'), "utf-8")

    assert unchecked(capsys, "two.jsonl")["rank-data"] == "not among this fit's checks"


@pytest.mark.parametrize("scaler", [None, torch.amp.GradScaler("cpu")], ids=["plain", "scaled"])
def test_a_plain_loops_ladder_has_the_scalers_rules_only_with_one(scaler, capsys):
    model = nn.Linear(8, 3)
    nnd.watch(model, torch.optim.SGD(model.parameters()), scaler=scaler, log_dir="run").close()

    assert ("scaler-not-updated" in unchecked(capsys, "run")) == (scaler is not None)


def test_a_finding_stands_beside_a_plot_that_shows_its_tensors(faulty):
    run = read_run(faulty)
    figure = Figures(run).showing(run.summary.findings[0])

    assert f"On the floor: net.{HOSTILE}.weight" in figure.caption
    assert "<svg" in re.search(r'<article id="not-in-opt.*?</article>', page(faulty), re.S)[0]


def test_a_warning_fails_only_the_stricter_gate(capsys):
    x, y = blobs()
    x[40] = torch.nan
    fit(Classifier(), loader(x, y), [nnd.NonFiniteGuard()], max_steps=16)

    assert command(capsys, ".", "--fail-on", "warning")[0] == 1
    assert command(capsys, ".", "--fail-on", "error")[0] == 0


@pytest.mark.parametrize("at_step", [0, 12])
def test_a_fit_that_raised_leaves_a_report_and_fails_the_gate(at_step, capsys):
    class Raising(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == at_step:
                raise ValueError("<oops> \udc80")
            return super().training_step(batch, batch_idx)

    with pytest.raises(ValueError, match="oops"):
        fit(Raising(), callbacks=nnd.default_callbacks(preflight=False))

    assert "raised ValueError" in page(".") and "oops" not in page(".")
    assert 'id="verdict" class="incomplete"' in page(".")
    assert command(capsys, ".", "--fail-on", "error")[0] == 1


def test_the_command_rebuilds_the_same_page_without_torch(healthy):
    shutil.copy(healthy / "nndebug/record-0001.jsonl", ".")
    script = (
        "import sys; from lightning_nndebug.cli import main\n"
        "assert main(['report', '.']) == main(['compare', '.', '.']) == 0\n"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)\n"
        "try: import a_module_that_is_not_there\n"
        "except ImportError: pass"
    )

    subprocess.run([sys.executable, "-W", "error::ImportWarning", "-c", script], check=True)

    assert Path("report.html").read_text(encoding="utf-8") == page(healthy)


def test_an_earlier_fit_does_not_replace_the_latest_report(capsys):
    for steps in (2, 3):
        fit(Classifier(), callbacks=[nnd.GradNormAggregator()], max_steps=steps)

    command(capsys, "nndebug/record-0001.jsonl")

    assert "in 3 steps" in page(".")
    assert "in 2 steps" in Path("nndebug/record-0001.report.html").read_text(encoding="utf-8")


def test_the_page_loads_nothing_and_names_stay_text(faulty):
    html = page(faulty)

    assert "&lt;img src=x onerror=alert(1)&gt;" in html
    assert "<img src=x" not in html and "\x1b" not in html
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="(.*?)"', html))
    assert not re.search(r"url\((?!#)|@import", html)


def test_the_ids_of_a_page_differ_and_each_reference_finds_one(faulty):
    ids = re.findall(r' id="(.*?)"', page(faulty))

    assert len(ids) == len(set(ids))
    assert set(ids) > set(re.findall(r'href="#(.*?)"', page(faulty))) != set()
    assert page(faulty).count("<style") == 1


def test_captions_and_tables_tell_nan_from_infinity(capsys):
    class Overflowing(Classifier):
        def training_step(self, batch, batch_idx):
            added = {2: torch.inf, 3: torch.inf, 4: torch.nan, 5: -torch.inf}.get(batch_idx, 0)
            return super().training_step(batch, batch_idx) + added

    fit(Overflowing(), callbacks=[nnd.GradNormAggregator()], max_steps=6)

    counts = "NaN or not measured at 1 of 6 steps. It is inf at 2 of 6 steps. It is -inf at 1 of"
    assert counts in page(".")
    losses = re.findall(r"^\| [2-5] \| (\S+)", command(capsys, ".", "--markdown")[1], re.M)
    assert losses == ["inf", "inf", "NaN", r"\-inf"]


def test_markdown_is_short_and_has_evidence_versions_and_settings(faulty, capsys):
    _, text = command(capsys, faulty, "--markdown")

    assert len(text) < 4000
    for part in ("not-in-optimizer", "Evidence: parameters", torch.__version__, "max_steps = 40"):
        assert part in text
    assert "<img" not in text and "|*b*" not in text and "\x1b" not in text


def test_no_output_holds_a_training_row(capsys):
    x, y = blobs()
    x[20, :2] = torch.tensor([0.7654321, torch.nan])
    fit(Classifier(), loader(x, y), nnd.default_callbacks(preflight=False), max_steps=8)

    outputs = [command(capsys, ".", option)[1] for option in ("--json", "--markdown")]

    for text in (*outputs, page(".")):
        assert "non-finite" in text and "0.7654" not in text


def test_drawing_leaves_the_random_streams_alone(faulty):
    before = random_state()
    to_html(read_run(faulty))
    assert_identical(before, random_state())


def test_findings_display_in_a_notebook_as_text(faulty):
    html = read_run(faulty).summary.findings[0]._repr_html_()

    assert "not-in-optimizer" in html and "&lt;img" in html and "<img" not in html


CLICKS = """<script>
const table = document.querySelector(".sortable");
const column = (n) => [...table.tBodies[0].rows].map((row) => row.cells[n].textContent);
const sortBy = (n) => (table.tHead.rows[0].cells[n].firstChild.click(), column(n));
const inside = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1 && a.bottom <= b.bottom + 1;
const box = (element) => element.getBoundingClientRect();
addEventListener("load", () => document.body.dataset.seen = JSON.stringify({
  up: sortBy(3), down: sortBy(3), norms: sortBy(4),
  pictures: [...document.querySelectorAll("svg image")].map((image) => box(image).height),
  clipped: [...document.querySelectorAll("svg text")]
    .filter((text) => !inside(box(text), box(text.closest("svg")))).map((text) => text.textContent),
  overflows: document.documentElement.scrollWidth > innerWidth,
}));
</script></body>"""


@pytest.mark.skipif(BROWSER is None, reason="needs chromium on PATH")
def test_a_browser_shows_the_page_and_sorts_the_table(faulty, tmp_path):
    path = tmp_path / "clicked.html"
    path.write_text(page(faulty).replace("</body>", CLICKS), encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]

    dom = subprocess.check_output([BROWSER, *flags, "--dump-dom", path.as_uri()], encoding="utf-8")

    seen = json.loads(unescape(re.search(r'data-seen="(.*?)"', dom)[1]))
    assert seen["up"] == ["3", "32", "96", "256"] == seen["down"][::-1]
    assert float(seen["norms"][0]) < float(seen["norms"][1]) and seen["norms"][2:] == ["", ""]
    assert len(seen["pictures"]) == 6 and all(seen["pictures"])  # Each with its colour bar.
    assert (seen["clipped"], seen["overflows"]) == ([], False)
