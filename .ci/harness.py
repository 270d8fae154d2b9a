"""Shared benchmark utilities: timing, simulation, metrics and Markdown output."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

import anomaly

type Array = NDArray[Any]


def time_call[T](call: Callable[[], T], min_duration: float) -> tuple[float, T]:
    """Return the minimum time of `call` in seconds, and its last return value.

    Run it once, then repeat it until `min_duration` seconds have elapsed.
    """
    times = []
    deadline = time.perf_counter() + min_duration
    while True:
        start = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - start)
        if time.perf_counter() >= deadline:
            return min(times), value
        del value  # Otherwise two return values would be in memory at once.


def draw_contaminated_table(
    rng: np.random.Generator,
    n: int,
    p: int,
    outlier_fraction: float,
    shift: float = 3.5,
    correlated: bool = True,
) -> Array:
    """Return n x p Gaussian values whose first rows are a cluster of outliers.

    `shift` is the cluster's Mahalanobis distance, as a multiple of the radius of the 1%
    threshold. If `correlated` is true, apply a random linear map to the rows.
    """
    X = rng.normal(size=(n, p))
    outlier_count = round(outlier_fraction * n)
    X[:outlier_count, 0] += shift * anomaly.chi2_threshold(p, 0.01) ** 0.5
    return X @ rng.normal(size=(p, p)) if correlated else X


def compute_auc(scores: Array, is_outlier: Array) -> float:
    """Return the area under the ROC curve, from the Mann-Whitney U statistic."""
    u_statistic = stats.mannwhitneyu(scores[is_outlier], scores[~is_outlier]).statistic
    return float(u_statistic / is_outlier.sum() / (~is_outlier).sum())


def format_mean_rates(rates: Sequence[Sequence[float]]) -> str:
    """Format the mean recall, the mean false-positive rate and the number of tables.

    `rates` has one pair of recall and false-positive rate for each table fitted.
    """
    if not rates:
        return "failed"
    recall, false_positive_rate = np.mean(rates, axis=0)
    return f"{recall:.0%} / {false_positive_rate:.1%} ({len(rates)})"


def print_header(title: str, *column_names: str) -> None:
    """Print the title and the header of a Markdown table."""
    print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*entries: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, entries)), "|", flush=True)
