"""Benchmark of masking and swamping: non-Gaussian training rows with 20% outliers."""

from collections.abc import Iterator, Sequence

import numpy as np
import peers
import real
from harness import Array, format_mean_rates, print_header, print_row
from peers import TimedFit

import anomaly

OUTLIER_FRACTION = 0.2

# A table whose first rows are contaminated, and the mask of its gross outliers. Recall
# counts only those, because the other contaminated rows overlap the uncontaminated.
type Case = tuple[Array, Array]


def generate_simulated_cases(rng: np.random.Generator, pattern: str) -> Iterator[Case]:
    """Yield tables of two Gaussian columns and one skewed or discrete column.

    The first column has outliers in the given `pattern`. Those beyond 6 standard
    deviations are gross.
    """
    for n in 300, 1000, 3000:
        outlier_count = round(OUTLIER_FRACTION * n)
        outliers_by_pattern = {
            "scattered": 10 * rng.normal(size=outlier_count),
            "clustered": 7 + rng.normal(size=outlier_count),
            "log-spaced": np.geomspace(3, 100, outlier_count),
        }
        non_gaussian_columns: list[Array] = [
            rng.poisson(2, n),
            rng.exponential(size=n),
            rng.lognormal(0, 0.7, n),
            rng.random(n) < 0.2,
            rng.exponential(size=n) * (rng.random(n) > 0.4),
        ]
        for column in non_gaussian_columns:
            X: Array = np.c_[rng.normal(size=(n, 2)), column]
            X[:outlier_count, 0] = outliers_by_pattern[pattern]
            yield X, abs(X[:, 0]) > 6


def generate_real_cases(rng: np.random.Generator) -> Iterator[Case]:
    """Yield real tables with noise of 10 standard deviations added to one column.

    Contaminated values beyond 8 standard deviations are gross.
    """
    for table in real.sample_tables(60):
        X = rng.permutation(table)[:2000]
        outlier_count = round(OUTLIER_FRACTION * len(X))
        column = X[:, rng.choice(np.flatnonzero(X.std(axis=0)))]
        mean = column.mean()
        sd = column.std()
        column[:outlier_count] += 10 * sd * rng.normal(size=outlier_count)
        yield X, (np.arange(len(X)) < outlier_count) & (abs(column - mean) > 8 * sd)


def compute_rates(fit: TimedFit, X: Array, is_gross: Array) -> list[float]:
    """Return the recall of gross outliers and the false-positive rate."""
    flags = fit.flag(X, 0.01, in_sample=True)
    return [flags[is_gross].mean(), flags[round(OUTLIER_FRACTION * len(X)) :].mean()]


def fit_mle_baseline(tables: Sequence[Array], min_duration: float) -> peers.Fits:
    """Fit each table by maximum likelihood, without timing it."""
    return [
        TimedFit(np.nan, np.arange(fit.n), fit.score, fit.flag)
        for fit in map(anomaly.fit_mle, tables)
    ]


def measure_masking() -> None:
    """Measure recall and false positives with 20% outliers in non-Gaussian tables."""
    rng = np.random.default_rng(0)
    estimators = peers.get_estimators(include_detmcd=False)
    estimators["fit_mle"] = fit_mle_baseline
    print_header(
        "Recall of gross outliers / false-positive rate at alpha = 0.01, with 20% of "
        "the rows contaminated (number of tables fitted)",
        *("outliers", *estimators),
    )
    cases_by_label = {
        pattern: generate_simulated_cases(rng, pattern)
        for pattern in ("scattered", "clustered", "log-spaced")
    }
    cases_by_label["additive noise in real tables"] = generate_real_cases(rng)
    for label, cases in cases_by_label.items():
        rates: dict[str, list[list[float]]] = {name: [] for name in estimators}
        for X, is_gross in cases:
            for name, estimator in estimators.items():
                if fit := estimator([X], 0)[0]:
                    rates[name].append(compute_rates(fit, X, is_gross))
        print_row(label, *map(format_mean_rates, rates.values()))
