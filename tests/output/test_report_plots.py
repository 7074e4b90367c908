"""Axes, curves and heat maps on numbers that are awkward to draw."""

import math
import re
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pygal.etree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_nndebug.output.report.axis import Axis
from lightning_nndebug.output.report.heat_map import NOT_FINITE, NOTHING, heat_map
from lightning_nndebug.output.report.pictures import depth_png, heat_map_png
from lightning_nndebug.output.report.plots import curve_svg
from lightning_nndebug.output.report.timeline import ABSENT, Grid, Timeline, by_depth


def heights(svg):
    paths = re.findall(r'<path d="([^"]*)" class="line reactive', svg)
    return [[float(y) for y in re.findall(r"[\d.]+", path)[1::2]] for path in paths]


def test_a_plot_is_the_same_with_and_without_lxml():
    drawn = []
    for choose in pygal.etree.etree.to_etree, pygal.etree.etree.to_lxml:
        choose()
        svg = curve_svg([0, 1, 2], [3, math.nan, 1], "step", "<loss> & \x01 more")
        drawn.append(ElementTree.canonicalize(svg, rewrite_prefixes=True))

    assert drawn[0] == drawn[1]


def test_far_apart_values_get_a_logarithmic_axis():
    axis = Axis([1e-4, 0.0, 1e-2, 1.0, math.inf], log=True)

    assert axis.positions([1e-4, 1e-2, 1.0]).tolist() == [0.0, 0.5, 1.0]
    assert [label for _, label in axis.ticks()] == ["1e-4", "0.001", "0.01", "0.1", "1"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(), max_size=4), st.booleans())
def test_any_numbers_give_a_few_distinct_ticks_on_the_axis(values, log):
    ticks = Axis(values, log).ticks()

    assert 1 <= len(ticks) == len({label for _, label in ticks}) <= 7
    assert all(-1e-6 <= at <= 1 + 1e-6 for at, _ in ticks)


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

    cells = np.asarray(heat_map(Grid([f"l{i}" for i in range(1000)], [0, 1, 2], values)).cells)

    assert cells[len(cells) // 2].tolist() == [NOTHING, NOT_FINITE, cells[:, 2].max()]
    assert (cells != 0).sum() == 3


def test_long_names_are_shortened_to_what_tells_them_apart():
    names = [f"model.encoder.layers.{i}.self_attention.q_proj.weight" for i in range(12)]

    labels = [label for _, label in heat_map(Grid(names, [0], np.ones((12, 1)))).layers]

    assert len(set(labels)) == 12 and all(label.endswith("q_proj") for label in labels)


@pytest.mark.parametrize("value", [0.0, ABSENT, math.nan, math.inf, 1e-45])
@pytest.mark.parametrize("draw", [depth_png, heat_map_png])
def test_pictures_take_any_value_and_name(draw, value):
    picture = draw(Grid(["层" * 40, ""], [0], np.full((2, 1), value)), "norm")

    assert Image.open(BytesIO(picture)).size == (350, 330)
