"""Against estimates written out in plain loops, and against SciPy's U statistic."""

import numpy as np
import pytest
from scipy import stats

from sb3_trust.compare import statistics, tables
from sb3_trust.compare.records import BINS


def middle_half(tasks):
    scores = sorted(score for task in tasks for score in task)
    return np.mean(scores[len(scores) // 4 : len(scores) - len(scores) // 4])


def stratified(estimate, tasks):
    rng = np.random.default_rng(1)
    return np.percentile([estimate([rng.choice(task, len(task)) for task in tasks]) for _ in range(2000)], [2.5, 97.5])


def test_the_interval_is_near_the_normal_one_for_many_seeds():
    values = np.random.default_rng(0).normal(size=400)
    expected = values.mean() + np.array([-1.96, 1.96]) * values.std() / 20
    np.testing.assert_allclose(statistics.interval(values), expected, atol=0.01)


def test_the_interquartile_mean_and_its_stratified_interval():
    tasks = list(np.random.default_rng(0).normal([[0], [3], [6]], 1, (3, 8)))
    value, *interval = statistics.interquartile_mean(tasks)
    assert value == pytest.approx(middle_half(tasks))
    np.testing.assert_allclose(interval, stratified(middle_half, tasks), atol=0.06)


def test_tasks_weigh_the_same_whatever_their_seeds():
    assert statistics.interquartile_mean([np.zeros(2), np.ones(10)]) == (0.5, 0.5, 0.5)


def test_the_probability_of_improvement():
    def reference(samples):
        pairs = zip(samples[:2], samples[2:], strict=True)
        return np.mean([np.mean([(a > b) + (a == b) / 2 for a in x for b in y]) for x, y in pairs])

    rng = np.random.default_rng(0)
    samples = [rng.integers(low, 6, size).astype(float) for low, size in ((2, 6), (1, 7), (0, 5), (0, 8))]
    value, *interval = statistics.probability_of_improvement(samples[:2], samples[2:])
    shares = [stats.mannwhitneyu(samples[i], samples[i + 2]).statistic / size for i, size in enumerate((30, 56))]
    assert value == pytest.approx(np.mean(shares))
    np.testing.assert_allclose(interval, stratified(reference, samples), atol=0.025)


def record(env, algo, seed, first, final):
    """An episode in each bin: the first half return ``first``, and the rest ``final``."""
    series = {"episodes": [1] * BINS, "return_sums": [first] * (BINS // 2) + [final] * (BINS // 2)}
    empty = {"evaluations": {}, "info_sums": {}, "limits": {}, "steps_taken": 100, "seconds": 1}
    return {"env": env, "algo": algo, "seed": seed, "settings": {"steps": 100}} | series | empty


def test_scores_are_scaled_by_the_default_range_or_the_users():
    finals = {("a", "ours"): [-50, 0], ("a", "ppo"): [-90, -50], ("b", "ours"): [600, 1000], ("b", "ppo"): [0, 800]}
    finals["b", "partial"] = [1, 2]
    firsts = {"a": -100, "b": 10}
    records = [
        record(env, algo, seed, firsts[env], final)
        for (env, algo), values in finals.items()
        for seed, final in enumerate(values)
    ]
    assert tables.score_ranges(records) == {"a": (-100, 0), "b": (0, 1000)}
    ours, ppo = tables.aggregate(records, "ppo").to_dict("records")
    assert (ours["iqm"], ppo["iqm"], ours["improvement"]) == pytest.approx((0.8, 0.3, (3.5 + 3) / 8))
    ours, _ = tables.aggregate(records, "ppo", {"b": (0, 4000)}).to_dict("records")
    assert ours["iqm"] == pytest.approx((0.25 + 0.5) / 2)


def test_where_no_episode_ended_the_latest_mean_stands():
    sparse = record("a", "ours", 0, 0, 0) | {"episodes": [0, 2] + [0] * 98, "return_sums": [0, 7] + [0] * 98}
    returns = tables.curves([sparse | {"elapsed": [0] * BINS}])["return"]
    assert np.isnan(returns[0]) and set(returns[1:]) == {3.5}
