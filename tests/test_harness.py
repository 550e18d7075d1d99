"""The searches and the saved results that the benchmarks rest on."""

import math

import pytest

from benchmarks.harness import search
from benchmarks.harness.search import Setting
from benchmarks.harness.store import Store

START = Setting(0.01, 0.1, 0.01)


def bowl(best):
    """Diverges above three times the best rate."""

    def score(setting):
        distance = sum(math.log(x / y) ** 2 for x, y in zip(setting, best, strict=True))
        return distance if setting.rate < 3 * best.rate else math.nan

    return score


@pytest.mark.parametrize("rate", [1e-5, 0.003, 0.02, 5.0])
def test_tuning_spends_its_trials_and_finds_the_rate_from_far_off(rate):
    score, tried = bowl(Setting(rate, 0.25, 0.01)), []
    start = search.rough_rate(score, START)
    tuned = search.tune(lambda setting: tried.append(setting) or score(setting), start, 12)
    assert len(set(tried)) == len(tried) == 12
    assert tuned.bracketed
    assert tuned.setting[1:] == (0.25, 0.01)
    assert 1 / 2 < tuned.setting.rate / rate < 2


def test_a_best_value_on_the_edge_is_not_called_bracketed():
    assert not search.tune(lambda setting: 1 / setting.rate, START, 12).bracketed


def test_a_bracket_passes_the_best_rate_on_both_sides():
    scores = search.bracket_rate(bowl(START._replace(rate=0.04)), START, 2, most_trials=9)
    assert list(scores) == [0.01, 0.02, 0.04, 0.08]


def test_a_second_process_reads_a_result_and_measures_only_what_was_forgotten(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("benchmarks.harness.store.RESULTS", tmp_path)
    first, second = (Store("study", ("workload", "seed")) for _ in range(2))
    assert first.score(("a, b", 1), lambda: math.inf) == math.inf
    assert first.score(("c", 1), lambda: 1 / 3) == 0.33333
    second.forget(["c"])
    assert second.score(("a, b", 1), lambda: 2) == math.inf
    assert second.score(("c", 1), lambda: 2) == 2
