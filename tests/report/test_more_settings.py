"""The report of sweeps that vary a warm-up and the optimizer's arguments."""

import re
from dataclasses import replace

import numpy as np
import pytest

from stability.settings import round_down, show
from sweeps.report.effects import effects_at
from sweeps.report.maps import MAX_SLICES, maps_of
from sweeps.report.terminal import terminal_map
from sweeps.report.zones import zones_of
from tests.report.samples import sample


def test_with_eight_settings_every_map_on_offer_says_what_check_does(eight):
    maps = maps_of(eight, eight.recommend(), [])
    assert [setting.name for setting in maps.settings] == list(eight.boundary.space.slice_names)
    assert maps.one_change and len(maps.slices) <= MAX_SLICES
    assert (eight.folder / "report.html").stat().st_size < 400_000
    assert all(setting.values[0] == 0 for setting in maps.settings if setting.name.endswith(("steps", "momentum")))
    view = maps.views[-1]
    for index, choices in enumerate(view.choices):
        assert {0, len(maps.settings[index].values) - 1} <= set(choices)
        for choice in choices:
            held = [*view.held[:index], choice, *view.held[index + 1 :]]
            for other, setting in enumerate(maps.settings):
                assert all(maps.column([*held[:other], at, *held[other + 1 :]]) for at in range(len(setting.values)))
            named = {setting.name: setting.values[at] for setting, at in zip(maps.settings, held, strict=True)}
            limit, words = eight.check(**named).max_safe_learning_rate, maps.column(held).words
            assert words.startswith(f"Rates up to {show(round_down(limit))} are" if limit else "No swept rate")


def test_momentum_is_drawn_on_its_own_scale_and_raises_the_edge_as_it_must(shared):
    result = sample(shared, "momentum")
    maps = maps_of(result, result.recommend(), [])
    (drawn,) = (setting for setting in maps.settings if setting.drawn)
    assert drawn.name == "optimizer.momentum" and not maps.one_change
    assert np.corrcoef(drawn.xs, -np.log1p(-np.array(drawn.values)))[0, 1] > 0.99999
    (effect,) = effects_at(result.boundary, result.present)
    assert effect.change == "Raising optimizer.momentum from 0 to 0.8"
    assert effect.factor == pytest.approx(1.8, rel=0.15)

    _, _, without, *_ = terminal_map(result, None)
    label, cells = without.rsplit(maxsplit=1)
    assert label == " with optimizer.momentum 0" and re.fullmatch(r"\.*=+~*x+", cells)
    for cell, rate in zip(
        cells, np.geomspace(*result.boundary.space.learning_rate.points, len(cells) + 1)[1:], strict=True
    ):
        assert result.check(learning_rate=rate, optimizer={"momentum": 0}).safe == (cell in ".=")


def test_a_warm_up_that_was_only_tried_as_a_remedy_has_the_zones_of_its_own_bursts(shared):
    result = sample(shared, "momentum")
    warmed = replace(result.present, warmup_steps=result.boundary.warmed.space.warmup_steps.high)
    plain, tried, untried = zones_of(result.boundary, [result.present, warmed, replace(warmed, warmup_steps=9999)])
    assert (plain.safe_to > 0.5, tried.safe_to, untried) == (True, 0, None)
