"""Benchmarks of the false-positive rate and the recall on simulated Gaussian tables."""

import numpy as np
import peers
from harness import (
    Array,
    draw_contaminated_table,
    format_mean_rates,
    print_header,
    print_row,
)
from peers import Fits

SHAPES = [(5, 1), (10, 2), (12, 10), (22, 10), (25, 20), (42, 20), (25, 5), (50, 10)]
SHAPES += [(100, 20), (50, 1), (50, 2), (50, 5), (100, 10), (200, 20), (500, 1)]
SHAPES += [(500, 10), (1000, 20)]

# The arguments n, p, outlier_fraction and shift of draw_contaminated_table.
CLUSTERS = [(100, 2, 0.25, 2), (1000, 2, 0.25, 1.5), (1000, 2, 0.4, 2)]
CLUSTERS += [(100, 2, 0.4, 3), (400, 20, 0.3, 3.5), (2000, 60, 0.2, 3.5)]
CLUSTERS += [(10_000, 40, 0.3, 3.5), (400, 40, 0.3, 3.5), (20, 2, 0.2, 2)]
CLUSTERS += [(20, 2, 0.2, 4), (30, 5, 0.2, 2), (30, 5, 0.2, 4), (22, 10, 0.1, 4)]
CLUSTERS += [(50, 2, 0.3, 1.65), (50, 5, 0.2, 2), (80, 10, 0.2, 2)]


def measure_false_positive_rates() -> None:
    """Compare the observed false-positive rate with alpha, by table shape."""
    rng = np.random.default_rng(0)
    comparators = {**peers.get_peers(), "textbook": peers.fit_textbook}
    print_header(
        "False-positive rate of new rows / of fitted rows; recall of new rows at twice "
        "the radius of the 1% threshold (number of tables fitted). alpha = 0.01 and "
        "the fitted rows have no outliers, unless stated",
        *("table", "anomaly.py", "alpha = 0.001", "20% outliers", *comparators),
    )
    for n, p in SHAPES:
        tables = list(rng.normal(size=(min(600, 100_000 // n), n, p)))
        fits = peers.fit_anomaly(tables, 0)
        entries = [format_rates(rng, tables, fits, alpha) for alpha in (0.01, 0.001)]
        contaminated_tables = [
            draw_contaminated_table(rng, n, p, 0.2, correlated=False)
            for _ in tables[::3]
        ]
        fits = peers.fit_anomaly(contaminated_tables, 0)
        entries.append(
            format_rates(rng, contaminated_tables, fits, 0.01, round(0.2 * n))
        )
        for name, estimator in comparators.items():
            # The comparators are slower, and their rates vary less on long tables.
            table_count = 5 if name == "textbook" or n >= 500 else 25
            fits = estimator(tables[:table_count], 0)
            entries.append(format_rates(rng, tables[:table_count], fits, 0.01))
        print_row(f"{n:,} x {p}", *entries)


def format_rates(
    rng: np.random.Generator,
    tables: list[Array],
    fits: Fits,
    alpha: float,
    outlier_count: int = 0,
) -> str:
    """Format the false-positive rates of new and fitted rows, and the recall.

    The first `outlier_count` rows of each table are outliers, and are not counted.
    """
    rates = []
    for X, fit in zip(tables, fits, strict=True):
        if fit is None:
            continue
        Y = draw_contaminated_table(rng, 2000, X.shape[1], 0.05, 2, correlated=False)
        outlier_flags, new_flags = np.split(fit.flag(Y, alpha), [round(0.05 * len(Y))])
        fitted_flags = fit.flag(X, alpha, in_sample=True)[outlier_count:]
        rates.append([new_flags.mean(), fitted_flags.mean(), outlier_flags.mean()])
    if not rates:
        return "failed"
    return "{:.2%} / {:.2%}; {:.0%} ({})".format(*np.mean(rates, axis=0), len(rates))


def measure_cluster_recall() -> None:
    """Measure the recall of a cluster of outliers, by its size and its distance."""
    rng = np.random.default_rng(0)
    estimators = {**peers.get_estimators(), "textbook": peers.fit_textbook}
    print_header(
        "Recall / false-positive rate at alpha = 0.01, with a cluster at R times the "
        "radius of the threshold (number of tables fitted)",
        *("table, outlier fraction, R", *estimators),
    )
    for n, p, outlier_fraction, shift in CLUSTERS:
        tables = [
            draw_contaminated_table(rng, n, p, outlier_fraction, shift)
            for _ in range(100 if n * p <= 2000 else 50 if n < 1000 else 5)
        ]
        # The slower estimators fit only the first tables.
        peer_table_count = 40 if n <= 100 else 10 if n <= 1000 else 2
        table_counts = {"anomaly.py": len(tables), "textbook": min(5, peer_table_count)}
        outlier_count = round(outlier_fraction * n)
        entries = []
        for name, estimator in estimators.items():
            subsample = tables[: table_counts.get(name, peer_table_count)]
            flags_by_table = [
                fit.flag(X, 0.01, in_sample=True)
                for X, fit in zip(subsample, estimator(subsample, 0), strict=True)
                if fit
            ]
            rates = [
                [flags[:outlier_count].mean(), flags[outlier_count:].mean()]
                for flags in flags_by_table
            ]
            entries.append(format_mean_rates(rates))
        print_row(f"{n:,} x {p}, {outlier_fraction:.0%}, {shift}", *entries)
