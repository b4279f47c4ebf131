"""Statistics over seeds. An array holds one value for each seed, and a sequence one for each task.

Those across tasks follow Agarwal et al. (arXiv:2108.13264). Intervals and p-values have
Bonferroni's correction for `test_count` comparisons.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

MIN_SEEDS = 3  # for an interval
RECOMMENDED_SEEDS = 5  # for calling a difference significant
ALPHA = 0.05


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    p: float | None = None


def estimate_mean(values: np.ndarray) -> Estimate:
    """With Student's interval."""
    if len(values) < MIN_SEEDS:
        return Estimate(values.mean())
    margin = stats.t.isf(ALPHA / 2, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return Estimate(values.mean(), values.mean() - margin, values.mean() + margin)


def estimate_difference(values: np.ndarray, baseline: np.ndarray, test_count: int) -> Estimate:
    """The difference of the means, with Welch's interval and two-sided p-value."""
    difference = values.mean() - baseline.mean()
    if min(len(values), len(baseline)) < MIN_SEEDS or not (np.ptp(values) or np.ptp(baseline)):
        return Estimate(difference)
    with warnings.catch_warnings(action="ignore"):  # of lost precision, if one side is constant
        test = stats.ttest_ind(values, baseline, equal_var=False)
    low, high = test.confidence_interval(1 - ALPHA / test_count)
    return Estimate(difference, float(low), float(high), min(1.0, test.pvalue * test_count))


def bootstrap_statistic(
    samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray], test_count: int
) -> Estimate:
    """A stratified percentile bootstrap: each sample's seeds are resampled separately."""
    value = float(statistic(*samples))
    if min(map(len, samples)) < MIN_SEEDS:
        return Estimate(value)
    low, high = stats.bootstrap(
        samples,
        lambda *resampled, axis: statistic(*resampled),
        n_resamples=5000,
        batch=1000,
        confidence_level=1 - ALPHA / test_count,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def estimate_interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of all runs but the lowest and the highest quarter, rounded down to whole runs."""
    return bootstrap_statistic(
        scores, lambda *t: stats.trim_mean(np.concatenate(t, -1), 0.25, -1), 1
    )


def estimate_improvement_probability(
    scores: Sequence[np.ndarray], baseline: Sequence[np.ndarray], test_count: int
) -> Estimate:
    """That a run scores above one of the baseline on a random task. A tie counts half."""

    def compute_probability(*samples: np.ndarray) -> np.ndarray:
        pairs = zip(samples[: len(scores)], samples[len(scores) :], strict=True)
        signs = (np.sign(first[..., :, None] - second[..., None, :]) for first, second in pairs)
        return (1 + np.mean([sign.mean((-1, -2)) for sign in signs], axis=0)) / 2

    return bootstrap_statistic([*scores, *baseline], compute_probability, test_count)
