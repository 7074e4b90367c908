"""Axes, curves and heat maps on numbers that are awkward to draw."""

import logging
import math
import os
import re
import subprocess
import sys
from io import BytesIO
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_nndebug.output.report.labels import distinct_labels
from lightning_nndebug.output.report.plots import curve_svg, depth_png, heat_map_png, heat_map_svg
from lightning_nndebug.output.report.timeline import ABSENT, Grid, Timeline, by_depth

GREY, RED = (200, 200, 200), (220, 38, 38)
SVG = "{http://www.w3.org/2000/svg}"


def heights(svg):
    """Of each unbroken piece of the first curve, from the top."""
    path = re.search(r'<path d="([^"]*)"[^>]*? style="[^"]*stroke: #1f77b4', svg)[1]
    return [[float(y) for y in re.findall(r"[\d.]+", part)[1::2]] for part in path.split("M")[1:]]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def pixels(png):
    return np.asarray(Image.open(BytesIO(png)).convert("RGB"))


def each_kind(name="a"):
    grid = Grid([name, "b"], [0, 1], np.array([[1e-3, 0.0], [1.0, math.inf]]))
    drawn = [draw(grid, "norm") for draw in (depth_png, heat_map_png, heat_map_svg)]
    return [*drawn, curve_svg([1, 2], [3, 4], name, "loss")]


def test_the_users_style_and_ours_do_not_meet():
    plain = each_kind()
    theirs = {
        "text.usetex": True,
        "font.size": 30,
        "axes.prop_cycle": matplotlib.cycler(color="rg"),
        "font.family": "no such font",
        "figure.facecolor": "black",
        "image.origin": "lower",
        "path.sketch": (1, 100, 2),
        "svg.image_inline": False,
    }
    with matplotlib.rc_context(theirs):
        before = dict(matplotlib.rcParams.copy())

        assert each_kind() == plain
        assert dict(matplotlib.rcParams.copy()) == before


def test_drawing_chooses_no_backend_and_nothing_else_imports_matplotlib():
    script = (
        "import sys; from lightning_nndebug.output.report import page, plots\n"
        "assert 'matplotlib' not in sys.modules\n"
        "plots.curve_svg([1], [1], 'x', 'y')\n"
        "import matplotlib\n"
        "assert 'matplotlib.pyplot' not in sys.modules\n"
        "assert not isinstance(dict.get(matplotlib.rcParams, 'backend'), str)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}

    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [r"$\frac$", "层 שלום", "<g id='a'> 0.123 &"])
def test_a_name_stays_text_and_causes_no_warning_or_log_line(name, caplog):
    caplog.set_level(logging.DEBUG)

    *_, heat_map, curve = each_kind(name)

    assert name in texts(heat_map) and name in texts(curve)
    assert caplog.records == []
    assert logging.getLogger("matplotlib").isEnabledFor(logging.DEBUG)


def test_far_apart_values_get_a_logarithmic_axis():
    svg = curve_svg(range(5), [1e-4, 1e-2, 1.0, 0.0, math.inf], "step", "loss")

    ((low, middle, high),) = heights(svg)
    assert low - middle == pytest.approx(middle - high)
    assert {"0.0001", "0.01", "1"} <= set(texts(svg))


@pytest.mark.filterwarnings("error")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(), max_size=4))
def test_any_numbers_give_a_few_ticks(values):
    labels = texts(curve_svg(range(len(values)), values, "step", "loss"))

    assert 4 <= len(labels) <= 18


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ys", [[], [1.0], [0.0, 0.0], [math.nan, math.inf], [-1e308, 1e-320]])
def test_a_degenerate_curve_is_still_valid_svg(ys):
    root = ElementTree.fromstring(curve_svg(range(len(ys)), ys, "<x>", "a & b\x00"))

    assert "<x>" in root.itertext()
    assert not [element for element in root.iter() if element.tag.endswith("script")]


def test_a_spike_and_a_gap_survive_the_thinning_of_a_long_curve():
    ys = np.ones(50_000)
    ys[30_001], ys[30_002] = 5.0, math.nan

    before, after = heights(curve_svg(range(len(ys)), ys, "step", "loss"))

    assert len(before) + len(after) <= 600
    assert before[-1] < before[0] == after[0]


def test_a_timeline_is_bounded_and_keeps_both_ends():
    timeline = Timeline()
    for step in range(1001):
        timeline.add(step, ["a"], np.array([float(step)]))

    grid = timeline.grid([])

    assert len(grid.steps) <= 64 and (grid.steps[0], grid.steps[-1]) == (0, 1000)
    assert grid.values.tolist() == [grid.steps]


def test_layers_are_ordered_as_they_run():
    names = ["head.weight", "head.unused.weight", "stem.weight"]

    assert by_depth(names, ["", "stem", "head"]) == [names[2], names[0], names[1]]


def test_one_bad_layer_among_a_thousand_shows_in_the_heat_map():
    values = np.ones((1000, 3))
    values[501] = 0.0, math.nan, 1e6

    picture = pixels(heat_map_png(Grid([f"l{i}" for i in range(1000)], [0, 1, 2], values), "norm"))

    cells = picture[27:247, [100, 190, 280]]
    lowest, highest = (68, 1, 84), (253, 231, 36)  # The ends of viridis.
    (rows,) = np.nonzero((cells != lowest).any(axis=(1, 2)))
    assert rows.tolist() in ([110], [111], [110, 111])
    assert list(map(tuple, cells[rows[0]])) == [GREY, RED, highest]


def test_long_names_are_shortened_to_what_tells_them_apart():
    names = [f"model.encoder.layers.{i}.self_attention.q_proj.weight" for i in range(12)]

    drawn = texts(heat_map_svg(Grid(names, [0], np.ones((12, 1))), "norm"))
    labels = [text for text in drawn if "self_at" in text]

    assert len(set(labels)) == 12 and all(label.endswith("q_proj") for label in labels)


def test_rows_that_would_be_shortened_alike_keep_what_differs():
    stacks = [f"model.{s}.layers.0.self_attn.q_proj.weight" for s in ("encoder", "decoder")]
    adapters = [f"base.model.h.3.attention.{n}_proj.lora_A.default.weight" for n in "qv"]

    drawn = texts(heat_map_svg(Grid(stacks + adapters, [0], np.ones((4, 1))), "norm"))

    assert {"encoder.0.q_proj", "decoder.0.q_proj", "3.q_proj.default"} <= set(drawn)


@given(st.lists(st.text("a0.", max_size=2), min_size=2, max_size=12, unique=True))
def test_no_two_rows_have_one_label(middles):
    labels = distinct_labels([f"{'x' * 20}{middle}{'y' * 20}.weight" for middle in middles])

    assert len(set(labels)) == len(middles) and max(map(len, labels)) <= 22


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, ABSENT, math.nan, math.inf, 1e-45])
@pytest.mark.parametrize("draw", [depth_png, heat_map_png])
def test_pictures_take_any_value_and_name(draw, value):
    picture = draw(Grid(["层" * 40, ""], [0], np.full((2, 1), value)), "norm")

    assert Image.open(BytesIO(picture)).size == (350, 330)
