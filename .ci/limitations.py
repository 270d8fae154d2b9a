"""Benchmark of the known limitations of a single Gaussian, and of their remedies.

Each simulate_* function draws a table that exhibits one limitation, injects outliers,
and returns the p-values of the default fit and those after each remedy. Some plausible
remedies are included to show that they fail.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from harness import Array, compute_auc, print_header, print_row
from scipy import ndimage, stats

import anomaly

SEED_COUNT = 20
ROW_COUNT = 1000
OUTLIER_SHIFT = 6  # In standard deviations of the uncontaminated values.


class Trial(NamedTuple):
    """The outlier mask of one table, and its p-values before and after each remedy."""

    is_outlier: Array
    default_pvalues: Array
    pvalues_by_remedy: dict[str, Array]
    alpha: float = 0.01


def draw_outlier_mask(rng: np.random.Generator, fraction: float = 0.02) -> Array:
    """Return a mask that selects `fraction` of ROW_COUNT rows at random."""
    return rng.permutation(ROW_COUNT) < fraction * ROW_COUNT


def draw_measurements(rng: np.random.Generator) -> tuple[Array, Array]:
    """Return 3 standard Gaussian columns with outliers in column 0, and their mask."""
    X: Array = rng.normal(size=(ROW_COUNT, 3))
    is_outlier = draw_outlier_mask(rng)
    X[is_outlier, 0] += OUTLIER_SHIFT
    return X, is_outlier


def compute_pvalues(X: Array, **options: Any) -> Array:
    """Return the p-values of the rows of X under `fit_mcd(X, **options)`."""
    return anomaly.fit_mcd(X, **options).pvalue(X, in_sample=True)


def compute_group_pvalues(X: Array, groups: Array) -> Array:
    """Return the p-value of each row under a separate fit to its group."""
    pvalues = np.empty(len(X))
    for group in np.unique(groups):
        pvalues[groups == group] = compute_pvalues(X[groups == group])
    return pvalues


def simulate_second_population(rng: np.random.Generator) -> Trial:
    """Shift 30% of the rows by 10 standard deviations in column 1."""
    X, is_outlier = draw_measurements(rng)
    groups = rng.random(ROW_COUNT) < 0.3
    X[groups, 1] += 10
    remedies = {
        "Fit each group": compute_group_pvalues(X, groups),
        "Pass h=0.75": compute_pvalues(X, h=0.75),
    }
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_id_column(rng: np.random.Generator) -> Trial:
    """Append a serial number that jumps to a new range for the last 25% of the rows."""
    X, is_outlier = draw_measurements(rng)
    ids = np.arange(ROW_COUNT)
    ids[round(0.75 * ROW_COUNT) :] += 50_000
    remedies = {"Drop the id": compute_pvalues(X)}
    return Trial(is_outlier, compute_pvalues(np.c_[X, ids]), remedies)


def simulate_drift(rng: np.random.Generator) -> Trial:
    """Add a drift to column 0 that reaches 20 standard deviations in the last 30%."""
    X, is_outlier = draw_measurements(rng)
    X[:, 0] += np.interp(np.linspace(0, 1, ROW_COUNT), [0.7, 1], [0, 20])
    residuals = X - ndimage.median_filter(X, size=51, axes=0)
    remedies = {"Subtract a rolling median of 51 rows": compute_pvalues(residuals)}
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_product_column(rng: np.random.Generator) -> Trial:
    """Draw quantity, price and their product with 1% noise; outliers are 20% higher."""
    quantity, price = rng.lognormal([[3], [2]], 0.8, (2, ROW_COUNT))
    total = quantity * price * rng.normal(1, 0.01, ROW_COUNT)
    is_outlier = draw_outlier_mask(rng)
    total[is_outlier] *= 1.2
    X = np.c_[quantity, price, total]
    remedies = {"Take logarithms": compute_pvalues(np.log(X))}
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_batches(rng: np.random.Generator) -> Trial:
    """Append 3 settings that are constant within each of 5 batches."""
    X, is_outlier = draw_measurements(rng)
    batches = rng.integers(5, size=ROW_COUNT)
    settings = rng.normal(size=(5, 3))[batches]
    X += settings  # Each measurement depends on one setting.
    table = np.c_[X, settings]
    remedies = {
        "Drop the settings and fit each batch": compute_group_pvalues(X, batches),
        "Pass h=0.9": compute_pvalues(table, h=0.9),
    }
    return Trial(is_outlier, compute_pvalues(table), remedies)


def simulate_angles(rng: np.random.Generator) -> Trial:
    """Make column 0 an angle in [0, 360) with mean 10 and standard deviation 15."""
    X, is_outlier = draw_measurements(rng)
    X[:, 0] = (10 + 15 * X[:, 0]) % 360
    centered = (X[:, 0] - stats.circmean(X[:, 0], high=360) + 180) % 360 - 180
    radians = np.radians(X[:, 0])
    X_centered = np.c_[centered, X[:, 1:]]
    X_cartesian = np.c_[np.sin(radians), np.cos(radians), X[:, 1:]]
    remedies = {
        "Center on the circular mean, in [-180, 180)": compute_pvalues(X_centered),
        "Replace the angle by its sine and cosine": compute_pvalues(X_cartesian),
    }
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_quantized_sensor(rng: np.random.Generator) -> Trial:
    """Round column 0 to integers, 60% of them 32, and add a jitter of 0.004."""
    X, is_outlier = draw_measurements(rng)
    X[:, 0] = np.round(32 + 0.6 * X[:, 0]) + rng.normal(0, 0.004, ROW_COUNT)
    rounded = np.c_[X[:, 0].round(), X[:, 1:]]
    remedies = {"Round to the sensor's resolution": compute_pvalues(rounded)}
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_breakdown(rng: np.random.Generator) -> Trial:
    """Draw 4 separated groups, so that no group has h rows."""
    X, is_outlier = draw_measurements(rng)
    groups = rng.choice(4, ROW_COUNT, p=[0.3, 0.25, 0.25, 0.2])
    X += np.array([[0, 0, 0], [20, 0, 0], [0, 40, 0], [0, 0, 40]])[groups]
    remedies = {
        "Fit each group": compute_group_pvalues(X, groups),
        "Pass h=0.75": compute_pvalues(X, h=0.75),
        "Pass h=0.9": compute_pvalues(X, h=0.9),
    }
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_survey(rng: np.random.Generator) -> Trial:
    """Draw 20 five-point items of one trait; 5% of respondents answer at random."""
    trait = rng.normal(size=(ROW_COUNT, 1))
    noise_sd = rng.lognormal(np.log(0.6), 0.4, (ROW_COUNT, 1))  # Varies by respondent.
    responses = 3.5 + 0.8 * trait + noise_sd * rng.normal(size=(ROW_COUNT, 20))
    X: Array = responses.round().clip(1, 5)
    is_outlier = draw_outlier_mask(rng, 0.05)
    X[is_outlier] = rng.integers(1, 6, X[is_outlier].shape)
    remedies = {"Pass tail=False": compute_pvalues(X, tail=False)}
    return Trial(is_outlier, compute_pvalues(X), remedies)


def simulate_subgroup_means(rng: np.random.Generator) -> Trial:
    """Test means of 5 parts; an outlying subgroup is shifted by 2.5 sd of one part."""
    parts: Array = rng.normal(size=(ROW_COUNT, 5, 3))
    is_outlier = draw_outlier_mask(rng)
    parts[is_outlier, :, 0] += 2.5
    means = parts.mean(axis=1)
    pvalues = anomaly.fit_mcd(parts.reshape(-1, 3)).pvalue(means)
    remedies = {"Fit the subgroup means": compute_pvalues(means)}
    return Trial(is_outlier, pvalues, remedies)


def simulate_strong_skew(rng: np.random.Generator) -> Trial:
    """Draw exp(2 * normal) columns, and test them at alpha = 1e-4."""
    Z, is_outlier = draw_measurements(rng)
    X = np.exp(2 * Z)
    remedies = {"Take logarithms": compute_pvalues(np.log(X))}
    return Trial(is_outlier, compute_pvalues(X), remedies, alpha=1e-4)


def simulate_incomplete_cluster(rng: np.random.Generator) -> Trial:
    """Shift 10% of the rows just beyond the threshold, and blank 20% of the values."""
    shape = 2, ROW_COUNT, 30
    X, clean = rng.normal(size=shape) + 10 * rng.normal(size=(2, ROW_COUNT, 1))
    is_outlier = draw_outlier_mask(rng, 0.1)
    X[is_outlier, :3] += [5, -5, 5]
    X, clean = np.where(rng.random(shape) < 0.2, np.nan, [X, clean])
    remedies = {"Fit rows without outliers": anomaly.fit_mle(clean).pvalue(X)}
    return Trial(is_outlier, compute_pvalues(X), remedies)


SIMULATIONS: dict[str, Callable[[np.random.Generator], Trial]] = {
    "A second population": simulate_second_population,
    "An id column": simulate_id_column,
    "A trend or drift": simulate_drift,
    "total = quantity x price": simulate_product_column,
    "Batches with constant settings": simulate_batches,
    "Angles that wrap around": simulate_angles,
    "A quantized sensor with jitter": simulate_quantized_sensor,
    "Past the breakdown point": simulate_breakdown,
    "A survey with 5% random answers": simulate_survey,
    "Subgroup means under a fit to single parts": simulate_subgroup_means,
    "exp(2 * normal) columns, alpha = 1e-4": simulate_strong_skew,
    "A nearby cluster, with 20% of the values missing": simulate_incomplete_cluster,
}


def format_metrics(trials: list[Trial], pvalues_by_trial: list[Array]) -> str:
    """Format the recall, the false-positive rate and the AUC, averaged over trials."""
    metrics = [
        [
            np.mean(pvalues[trial.is_outlier] < trial.alpha),
            np.mean(pvalues[~trial.is_outlier] < trial.alpha),
            compute_auc(-pvalues, trial.is_outlier),
        ]
        for trial, pvalues in zip(trials, pvalues_by_trial, strict=True)
    ]
    return "{:.0%} / {:.2%} ({:.3f})".format(*np.mean(metrics, axis=0))


def measure_limitations() -> None:
    """Measure each known limitation, before and after its remedy."""
    print_header(
        "Recall / false-positive rate (AUC) at alpha = 0.01 unless stated, averaged "
        f"over {SEED_COUNT} tables of {ROW_COUNT:,} rows",
        *("limitation", "default fit", "remedy", "after the remedy"),
    )
    for label, simulate in SIMULATIONS.items():
        trials = [simulate(np.random.default_rng(seed)) for seed in range(SEED_COUNT)]
        before = format_metrics(trials, [trial.default_pvalues for trial in trials])
        for remedy in trials[0].pvalues_by_remedy:
            pvalues_by_trial = [trial.pvalues_by_remedy[remedy] for trial in trials]
            print_row(label, before, remedy, format_metrics(trials, pvalues_by_trial))
