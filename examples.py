"""Worked examples of anomaly.py. Each prints its results, and some save figures."""

import argparse
import importlib.util
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import signal, stats

# matplotlib is optional: it is imported only when a figure is drawn.
lazy from matplotlib.animation import PillowWriter
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

import anomaly

type Array = NDArray[Any]
type Estimator = Callable[[Array], Any]
type InfluenceFunction = Callable[[float], Array]
type NamedFits = Mapping[str, anomaly.Gaussian]


# --------------------------------------------------------------------------------------
# Examples. Each takes the output directory for its figures, or None to save none.
# --------------------------------------------------------------------------------------


def flag_outliers(output_directory: Path | None) -> None:
    """Flag the outlying rows of a table with one call."""
    X, is_outlier = make_contaminated_table()
    flags = anomaly.outliers(X, alpha=0.01)
    print(f"outliers(X) flags {format_flag_counts(flags, is_outlier)}.")
    print("At alpha = 0.01, the expected false-positive rate on Gaussian rows is 1%.")


def run_reference(output_directory: Path | None) -> None:
    """Run the published Fast-MCD of Part I, and apply a chi-square threshold."""
    X, is_outlier = make_contaminated_table()
    solution = anomaly.fast_mcd(X)
    print(f"The raw MCD is fitted to {len(solution.support)} of the {len(X)} rows.")
    print(f"The reweighted estimate is fitted to {len(solution.inliers)} inliers.")
    flags = solution.reweighted.score(X) > anomaly.chi2_threshold(2, 0.01)
    print(f"The reweighted estimate flags {format_flag_counts(flags, is_outlier)}.")


def score_heights(output_directory: Path | None) -> None:
    """Score one column: 100 heights from N(170, 10^2), and 3 injected outliers."""
    heights = np.array(HEIGHTS.split(), dtype=float)
    fit = anomaly.fit_mle(heights[:100])
    print(
        f"The first 100 heights have mean {fit.mean[0]:.2f} and variance "
        f"{fit.cov[0, 0]:.2f}."
    )
    for alpha, decimals in (0.01, 4), (0.157, 1):
        threshold = anomaly.chi2_threshold(1, alpha)
        print(f"The chi-square threshold at {alpha:.1%} is {threshold:.{decimals}f}.")
    print(
        "The threshold 2.0 is that of Akaike's information criterion, which accepts an "
        "extra parameter if it reduces -2 log likelihood by more than 2. A separate "
        "mean for one row reduces it by that row's score. The criterion therefore has "
        "a false-positive rate of 15.7%, so choose alpha explicitly."
    )
    print(
        "This example uses the chi-square threshold so that its numbers can be checked "
        "against published tables. That threshold treats the mean and variance as "
        "known."
    )
    print(
        "fit.flag accounts for their estimation error: at 1.0% its threshold is "
        f"{fit.threshold(0.01):.4f}."
    )
    scores, threshold = fit.score(heights), anomaly.chi2_threshold(1, 0.01)
    for i in np.flatnonzero(scores > threshold):
        print(f"Row {i} is flagged: height {heights[i]:.1f}, score {scores[i]:.4f}")
    if output_directory:
        is_outlier = np.arange(len(heights)) >= 100
        path = output_directory / "heights.png"
        plot_scores(path, {"Heights": scores}, is_outlier, threshold)
        plot_chi_square_tail(output_directory / "chi_square_tail.png")


def compare_fits_on_iris(output_directory: Path | None) -> None:
    """Compare the MLE and the MCD on iris with 20 injected outliers, split 70:30."""
    table = np.array([row.split(",") for row in IRIS.split()], dtype=float)
    X, is_outlier = table[:, :4], table[:, 4] == 1
    X_train, X_test, is_test_outlier = X[:84], X[84:], is_outlier[84:]
    threshold = anomaly.chi2_threshold(4, 0.025)
    print(f"{is_outlier[:84].sum()} of the {len(X_train)} training rows are outliers.")
    print(
        "Each fit has its own threshold. To compare them on one scale, both use the "
        f"0.975 quantile of chi-square(4) here, which is {threshold:.2f}."
    )
    print("The results on the test rows are:")
    fits = {"MLE": anomaly.fit_mle(X_train), "MCD": anomaly.fit_mcd(X_train)}
    scores_by_fit = {name: fit.score(X_test) for name, fit in fits.items()}
    for name, scores in scores_by_fit.items():
        max_uncontaminated = scores[~is_test_outlier].max()
        min_outlier = scores[is_test_outlier].min()
        relation = "separated" if min_outlier > max_uncontaminated else "overlapping"
        print(
            f"{name}: uncontaminated rows score at most {max_uncontaminated:.1f} and "
            f"outliers at least {min_outlier:.1f}, so the classes are {relation}. "
            f"It flags {format_flag_counts(scores > threshold, is_test_outlier)}."
        )
    if output_directory:
        path = output_directory / "iris_scores.png"
        plot_scores(path, scores_by_fit, is_test_outlier, threshold)
        plot_scatter_matrix(output_directory / "iris_matrix.png", X, is_outlier)


def show_masking(output_directory: Path | None) -> None:
    """Show masking: clustered outliers inflate the MLE until it flags none of them."""
    X, is_outlier = make_contaminated_table()
    fits = {"MLE": anomaly.fit_mle(X), "MCD": anomaly.fit_mcd(X)}
    for name, fit in fits.items():
        counts = format_flag_counts(fit.flag(X, in_sample=True), is_outlier)
        print(f"The {name} has mean {fit.mean.round(2)}, and flags {counts}.")
    oracle_fit = anomaly.fit_mle(X[~is_outlier])
    print(
        "The MCD should approximate the MLE of the uncontaminated rows, which has mean "
        f"{oracle_fit.mean.round(2)}."
    )
    if output_directory:
        path = output_directory / "ellipses.png"
        plot_tolerance_ellipses(path, X, is_outlier, fits, oracle_fit)
        plot_distances(output_directory / "distances.png", X, is_outlier, fits)


def check_equivariance(output_directory: Path | None) -> None:
    """Check affine equivariance: rescaling and rotating the columns changes no flag."""
    X, is_outlier = make_contaminated_table()
    cos, sin = math.cos(0.8), math.sin(0.8)
    tables = {
        "original": X,
        "rescaled": X * [1000, 1.8] + [0, 32],
        "rotated and rescaled": X @ [[cos, sin], [-sin, cos]] * [1000, 1.8],
    }
    rules = {"outliers": anomaly.outliers, "the coordinatewise rule": flag_by_column}
    for rule_name, flag_rows in rules.items():
        flags_by_table = {name: flag_rows(Y) for name, Y in tables.items()}
        for table_name, flags in flags_by_table.items():
            changed_count = (flags != flags_by_table["original"]).sum()
            print(
                f"On the {table_name} table, {rule_name} flags "
                f"{format_flag_counts(flags, is_outlier)}; {changed_count} changed."
            )
    print("The coordinatewise rule is invariant to rescaling, but not to rotation.")


def flag_by_column(X: Array) -> Array:
    """Flag the rows that have a value over 3 scaled MADs from its column's median."""
    robust_sd = stats.median_abs_deviation(X, scale="normal")
    return np.asarray((abs(X - np.median(X, axis=0)) > 3 * robust_sd).any(axis=1))


def compare_with_textbook(output_directory: Path | None) -> None:
    """Compare the 1999 algorithm with the default, on outlier-free 60 x 6 tables."""
    tables = np.random.default_rng(0).normal(size=(20, 60, 6))
    for name, textbook in ("textbook=True", True), ("the default", False):
        flags = [anomaly.outliers(X, textbook=textbook, starts=100) for X in tables]
        print(f"At a nominal 1%, {name} flags {np.mean(flags):.1%} of the rows.")
    print(
        "Both select the half of the rows with the smallest covariance determinant, "
        "which underestimates the covariance of a small sample. The 1999 algorithm "
        "reweights once and uses the asymptotic chi-square distribution. The default "
        "reweights to convergence and uses the finite-sample F and Beta distributions."
    )


def fit_skewed_columns(output_directory: Path | None) -> None:
    """Fit skewed columns: a log transform trades recall for fewer false positives."""
    X = np.random.default_rng(0).lognormal(size=(2000, 3))
    is_outlier = np.arange(len(X)) < 10
    X[is_outlier, 0] = 100
    default_fit = anomaly.fit_mcd(X)
    for fit in anomaly.fit_mcd(X, textbook=True), default_fit:
        counts = format_flag_counts(fit.flag(X, in_sample=True), is_outlier)
        print(f"{fit}\n  flags {counts}.")
    counts = format_flag_counts(anomaly.outliers(np.log(X)), is_outlier)
    print(f"The logarithms are Gaussian. On them, outliers flags {counts}.")
    X_moderate = np.where(X == 100, 20, X)
    for scale, Y in ("original", X_moderate), ("log", np.log(X_moderate)):
        detected_count = anomaly.outliers(Y)[is_outlier].sum()
        print(
            f"With outliers of 20 in place of 100, on the {scale} scale, "
            f"{detected_count} of 10 are detected."
        )
    print(
        "A log transform suits positive columns with multiplicative variation, but it "
        "reduces recall. Do not replace zeros by NaN to apply it: a zero may be the "
        "erroneous value."
    )
    flags = default_fit.flag(X, 1e-6, in_sample=True)
    print(
        "alpha is the false-positive rate only for Gaussian rows: here alpha = 1e-6 "
        f"flags {flags[~is_outlier].mean():.1%} of the uncontaminated rows and "
        f"{flags[is_outlier].sum()} of the 10 outliers."
    )
    top_indices = np.argsort(-default_fit.score(X))[:20]
    print(
        "To inspect a fixed number of rows, rank them by score: the 20 highest include "
        f"{is_outlier[top_indices].sum()} of the 10 outliers."
    )
    if output_directory:
        path = output_directory / "score_distribution.png"
        plot_score_distribution(path, default_fit, X, is_outlier)


def trace_c_steps(output_directory: Path | None) -> None:
    """Trace the C-steps of one start: the log-determinant decreases to convergence."""
    X, is_outlier = make_contaminated_table()
    print(
        f"There are {math.comb(len(X), 101):.2e} subsets of 101 of the 200 rows, so an "
        "exhaustive search is infeasible."
    )
    subset = np.sort(np.random.default_rng(1).permutation(len(X))[:101])
    frames: list[CStepFrame] = []
    for step in range(len(X)):
        fit = anomaly.fit_mle(X[subset])
        title = f"Step {step}: log-determinant {np.linalg.slogdet(fit.cov)[1]:.4f}"
        print(f"{title}, {is_outlier[subset].sum()} outliers among {len(subset)} rows")
        frames.append(CStepFrame(title, subset, fit))
        previous_subset, subset = subset, anomaly.c_step(X, subset)
        if np.array_equal(subset, previous_subset):
            break
    if output_directory:
        animate_c_steps(output_directory / "c_steps.gif", X, is_outlier, frames)


def measure_breakdown(output_directory: Path | None) -> None:
    """Measure the breakdown value of five location estimators on 20 values."""
    sample = np.random.default_rng(0).normal(size=20)
    estimators: dict[str, Estimator] = {
        "mean": np.mean,
        "10% trimmed mean": lambda X: stats.trim_mean(X, 0.1),
        "median": np.median,
        "MCD, h = 15": lambda X: anomaly.fit_mcd(X, h=15).raw.mean,
        "MCD, h = 11": lambda X: anomaly.fit_mcd(X, h=11).raw.mean,
    }
    print("The smallest contaminated fraction that makes each estimate unbounded is:")
    for name, estimator in estimators.items():
        print(f"{name:>18}: {anomaly.empirical_breakdown(estimator, sample):.2f}")
    for h in 15, 11:
        print(
            f"For h = {h}, the formula gives {anomaly.breakdown_value(20, 1, h):.2f}."
        )

    print("With the largest of the 20 values replaced by x, the estimates are:")
    for value in 10, 1e3, 1e9, 1e300:
        contaminated = np.append(np.sort(sample)[:-1], value)
        print(
            f"  x = {value:<6g} mean {contaminated.mean():.3g}, "
            f"median {np.median(contaminated):.3g}, "
            f"MCD {anomaly.fit_mcd(contaminated).mean[0]:.3g}"
        )
    if output_directory:
        animate_breakdown(output_directory / "mean_breakdown.gif", np.sort(sample))


def measure_influence(output_directory: Path | None) -> None:
    """Compare empirical influence functions with their closed forms, at N(0, 1)."""
    sample = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    estimators: dict[str, tuple[Estimator, InfluenceFunction]] = {
        "mean": (np.mean, anomaly.mean_influence),
        "median": (np.median, anomaly.median_influence),
        "MCD, h = 0.75 n": (
            lambda X: anomaly.fit_mcd(X, h=round(0.75 * len(X))).raw.mean[0],
            lambda x: anomaly.mcd_influence(x, 0.75)[0],
        ),
    }
    points = [-4, -2, -0.9, -0.5, 0.5, 0.9, 2, 4]
    curves: dict[str, tuple[Array, InfluenceFunction]] = {}
    for name, (estimator, closed_form) in estimators.items():
        values = [
            anomaly.empirical_influence(estimator, sample, x, 100) for x in points
        ]
        curves[name] = (np.array(values), closed_form)
    print("Each entry is the empirical influence at x, then the closed form.")
    print(f"{'x':>5}" + "".join(f"{name:>18}" for name in curves))
    for i, x in enumerate(points):
        entries = [
            f"{empirical[i]:.2f} ({closed_form(x)[0]:z.2f})"
            for empirical, closed_form in curves.values()
        ]
        print(f"{x:>5}" + "".join(f"{entry:>18}" for entry in entries))
    print(
        "The influence function of the mean is unbounded, that of the median is "
        "bounded, and that of the MCD is zero for large |x|."
    )
    if output_directory:
        plot_influence(output_directory / "influence.png", points, curves)


def monitor_pump(output_directory: Path | None) -> None:
    """Fit contaminated history, save and load the model, and explain new alarms."""
    rng = np.random.default_rng(0)

    def simulate_pump(row_count: int) -> dict[str, Array]:
        load = rng.normal(size=row_count)
        return {
            "flow": 120 + 15 * load + rng.normal(0, 3, row_count),
            "pressure": 6 + 0.8 * load + rng.normal(0, 0.15, row_count),
            "current": 40 + 5 * load + rng.normal(0, 1, row_count),
            "temperature": 60 + 4 * load + rng.normal(0, 1, row_count),
        }

    history = simulate_pump(1000)
    is_faulty = np.isin(np.arange(1000), range(300, 400))
    history["pressure"][is_faulty] *= 0.5
    fit = anomaly.fit_mcd(history)
    counts = format_flag_counts(fit.flag(history, in_sample=True), is_faulty)
    print("A simulated pump has a faulty pressure sensor in 100 of 1,000 rows.")
    print(f"The fit is {fit}.")
    print(f"In the training rows it flags {counts}.")
    with tempfile.TemporaryDirectory() as model_directory:
        path = Path(model_directory, "pump.json")
        path.write_text(json.dumps(fit.to_dict()))
        model = anomaly.from_dict(json.loads(path.read_text()))
        print(f"The model is saved as {path.stat().st_size} bytes of JSON and loaded.")
    new_rows = simulate_pump(50)
    # These temperatures are within the marginal range, but improbable given the load.
    new_rows["temperature"][47:] += 8
    new_rows["current"][20] -= 9
    contributions, pvalues = model.explain(new_rows), model.pvalue(new_rows)
    alarm_columns = {
        int(i): list(history)[contributions[i].argmax()]
        for i in np.flatnonzero(model.flag(new_rows, alpha=0.001))
    }
    for i, column in alarm_columns.items():
        value = new_rows[column][i]
        print(f"Alarm at row {i} (p = {pvalues[i]:.0e}): {column} is {value:.1f}")
    if output_directory:
        path = output_directory / "monitor.png"
        plot_alarms(path, model.score(new_rows), model.threshold(0.001), alarm_columns)


def isolate_faults(output_directory: Path | None) -> None:
    """Isolate several faulty columns by removing the largest contributor repeatedly."""
    rng = np.random.default_rng(0)
    # 12 sensors measure 2 latent factors.
    X: Array = rng.normal(size=(1000, 2)) @ rng.normal(size=(2, 12))
    X += rng.normal(0, 0.2, X.shape)
    fit, row = anomaly.fit_mle(X), X[0].copy()
    row[[2, 5]] += 4
    faulty_columns = []
    while fit.flag(row, alpha=0.001):
        faulty_columns.append(int(fit.explain(row).argmax()))
        row[faulty_columns[-1]] = np.nan
    print(
        "Columns 2 and 5 were shifted. The row is no longer flagged without columns "
        f"{sorted(faulty_columns)}."
    )
    print(
        "With few sensors per latent factor, faults in two columns can be "
        "indistinguishable from one fault in a third."
    )


def fit_groups(output_directory: Path | None) -> None:
    """Fit each group of an outlier-free table, and test it for any outlier."""
    rng = np.random.default_rng(0)
    sites = rng.choice(["north", "south"], 1000, p=[0.7, 0.3])
    X = rng.normal(size=(1000, 2)) + 10 * (sites == "south")[:, None]
    print(f"A pooled fit flags {anomaly.outliers(X).mean():.0%} of the rows.")
    for site in np.unique(sites):
        group = X[sites == site]
        # The Bonferroni correction, alpha / n, gives a family-wise error rate of alpha.
        has_outlier = anomaly.outliers(group, 0.01 / len(group)).any()
        print(
            f"The fit to the {site} site flags {anomaly.outliers(group).mean():.1%} of "
            f"its rows. The Bonferroni test finds {'an' if has_outlier else 'no'} "
            "outlier."
        )


def calibrate_threshold(output_directory: Path | None) -> None:
    """Calibrate the threshold for an outlier-free time series on held-out rows."""
    innovations = np.random.default_rng(0).normal(size=(12_000, 30))
    X = signal.lfilter([1], [1, -0.9], innovations, axis=0)  # AR(1), coefficient 0.9
    X_train, X_calibration, X_test = X[:500], X[500:2500], X[2500:]
    X_calibration[7] = np.nan  # An all-NaN row scores NaN, which nanquantile ignores.
    fit = anomaly.fit_mle(X_train)
    thresholds = {
        "the F distribution": fit.threshold(0.01),
        "the training rows": np.nanquantile(fit.score(X_train), 0.99),
        "held-out rows": np.nanquantile(fit.score(X_calibration), 0.99),
    }
    for source, threshold in thresholds.items():
        flagged_fraction = (fit.score(X_test) > threshold).mean()
        print(
            f"A 1% threshold from {source} flags {flagged_fraction:.1%} of the later "
            "rows."
        )
    print(
        "Autocorrelation reduces the effective sample size, so the model overfits and "
        "false positives occur in runs. Hold out a later time interval, not a random "
        "sample of rows. Under a trend the false-positive rate keeps increasing: "
        "detrend the series, or refit periodically."
    )


def fit_missing_values(output_directory: Path | None) -> None:
    """Fit a table in which almost every row is incomplete, and impute its values."""
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(1000, 30)) + 3 * rng.normal(size=(1000, 1))
    is_outlier = np.arange(1000) < 100
    complete[is_outlier, :3] += [6, -6, 6]
    is_missing = rng.random(complete.shape) < 0.1
    X = np.where(is_missing, np.nan, complete)
    print(f"Only {np.sum(~is_missing.any(axis=1))} of the 1,000 rows are complete.")

    fit = anomaly.fit_mcd(X)
    counts = format_flag_counts(fit.flag(X, in_sample=True), is_outlier)
    print(f"The fit uses every observed value, and flags {counts}.")
    median_imputed = np.where(is_missing, np.nanmedian(X, axis=0), X)
    counts = format_flag_counts(anomaly.fit_mcd(median_imputed).flag(X), is_outlier)
    print(f"A fit after imputation by column medians flags {counts}.")
    for name, imputed in ("fit.impute", fit.impute(X)), ("medians", median_imputed):
        error = np.sqrt(np.mean((imputed - complete)[is_missing] ** 2))
        print(f"The root mean square error of imputation by {name} is {error:.1f}.")


def run_detector(output_directory: Path | None) -> None:
    """Wrap fit_mcd in a scikit-learn outlier detector that passes check_estimator."""
    if not importlib.util.find_spec("sklearn"):
        print("This example requires scikit-learn.")
        return
    detector = make_detector_class()()
    detector.fit(np.random.default_rng(0).normal(size=(500, 2)))
    predictions = detector.predict([[0, 0], [9, 9]])
    print(f"For the rows [0, 0] and [9, 9], the detector predicts {predictions}.")


def make_detector_class() -> Any:
    """Return the detector class. To pickle its instances, copy it to module level."""
    from sklearn.base import BaseEstimator, OutlierMixin
    from sklearn.utils.validation import check_is_fitted, validate_data

    class Detector(OutlierMixin, BaseEstimator):  # type: ignore[misc]
        # check_estimator requires the default alpha to flag some of its training rows.
        def __init__(self, alpha: float = 0.05) -> None:
            self.alpha = alpha

        def fit(self, X: Any, y: Any = None) -> Self:
            self.model_ = anomaly.fit_mcd(validate_data(self, X, ensure_min_samples=2))
            self.offset_ = -self.model_.threshold(self.alpha)
            return self

        def score_samples(self, X: Any) -> Array:
            check_is_fitted(self)
            return -self.model_.score(validate_data(self, X, reset=False))

        def decision_function(self, X: Any) -> Array:
            return self.score_samples(X) - self.offset_

        def predict(self, X: Any) -> Array:
            return np.where(self.decision_function(X) < 0, -1, 1)

    return Detector


def fit_spectra(output_directory: Path | None) -> None:
    """Fit principal components when a table has more columns than rows."""
    rng = np.random.default_rng(0)
    pure_spectra = stats.norm.pdf(np.arange(500), [[100], [250], [400]], 20)
    concentrations = rng.normal(1, 0.1, (80, 3))
    concentrations[:4, 0] += 1  # 4 outliers within the principal subspace
    X = concentrations @ pure_spectra + rng.normal(0, 0.0002, (80, 500))
    X[4, 170] += 0.01  # 1 outlier outside it: a spike in one channel
    X_centered = X - np.median(X, axis=0)
    loadings = np.linalg.svd(X_centered, full_matrices=False).Vh[:3]
    components = X_centered @ loadings.T
    orthogonal_distances = np.linalg.norm(X_centered - components @ loadings, axis=1)
    flags = anomaly.outliers(np.c_[components, np.log(orthogonal_distances)])
    print(
        "Each of 80 spectra of 500 channels is reduced to 3 principal components and "
        "the logarithm of its orthogonal distance from their subspace."
    )
    counts = format_flag_counts(flags, np.arange(80) < 5)
    print(f"On those 4 columns, outliers flags {counts}.")


def format_flag_counts(flags: Array, is_outlier: Array) -> str:
    """Return the counts of true positives and false positives, as a phrase."""
    return (
        f"{flags[is_outlier].sum()} of {is_outlier.sum()} outliers and "
        f"{flags[~is_outlier].sum()} of {(~is_outlier).sum()} uncontaminated rows"
    )


def make_contaminated_table() -> tuple[Array, Array]:
    """Return 160 correlated Gaussian rows with 40 outliers, and the outlier mask."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(200, 2)) @ [[1, 0.8], [0, 0.6]]
    X[160:] = rng.normal((3.5, -2.5), 0.5, (40, 2))
    return X, np.arange(200) >= 160


# --------------------------------------------------------------------------------------
# Figures. plot_* and animate_* save a file at `path`; draw_* add to existing axes.
# --------------------------------------------------------------------------------------

FIT_COLORS = {"MLE": "tab:red", "MCD": "tab:blue"}


class CStepFrame(NamedTuple):
    """One frame of the C-step animation: the row indices of a subset, and its MLE."""

    title: str
    subset: Array
    fit: anomaly.Gaussian


def create_figure(
    row_count: int = 1,
    column_count: int = 1,
    size: tuple[float, float] = (7, 4.5),
    **subplot_options: Any,
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `size` inches, and its grid of axes in row-major order."""
    figure = Figure(figsize=size, layout="constrained")
    figure.subplots(row_count, column_count, **subplot_options)
    return figure, figure.axes


def draw_points(ax: Axes, x: Array, y: Array, is_outlier: Array) -> None:
    """Draw a scatter plot with a separate marker for the injected outliers."""
    ax.scatter(x[~is_outlier], y[~is_outlier], 12, "0.4", label="uncontaminated row")
    ax.scatter(
        x[is_outlier], y[is_outlier], 22, "darkorange", marker="x", label="outlier"
    )


def draw_ellipse(ax: Axes, fit: anomaly.Gaussian, score: float, **style: Any) -> None:
    """Draw the mean of `fit`, and the contour on which its score equals `score`."""
    angles = np.linspace(0, 2 * np.pi, 200)
    unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
    contour = fit.mean + score**0.5 * unit_circle @ fit.factor
    ax.plot(*contour.T, **style)
    ax.plot(*fit.mean, "P", color=style["color"], markersize=9, markeredgecolor="w")


def draw_tolerance_ellipses(ax: Axes, fits: NamedFits) -> None:
    """Draw the contour of each fit's threshold at alpha = 1%."""
    for name, fit in fits.items():
        label = f"{name}, 1% threshold"
        draw_ellipse(ax, fit, fit.threshold(0.01), color=FIT_COLORS[name], label=label)


def plot_scores(
    path: Path, scores_by_fit: dict[str, Array], is_outlier: Array, threshold: float
) -> None:
    """Plot the scores against the row index, in one panel per fit."""
    panel_count = len(scores_by_fit)
    figure, axes = create_figure(1, panel_count, (3 + 4 * panel_count, 4), sharey=True)
    for ax, (name, scores) in zip(axes, scores_by_fit.items(), strict=True):
        draw_points(ax, np.arange(len(scores)), scores, is_outlier)
        label = f"threshold {threshold:.2f}"
        ax.axhline(threshold, color="k", linestyle="--", label=label)
        ax.set(title=name, xlabel="row index")
    axes[0].set(ylabel="score", yscale="log" if panel_count > 1 else "linear")
    axes[0].legend(loc="upper left")
    figure.savefig(path)


def plot_chi_square_tail(path: Path) -> None:
    """Plot the chi-square(1) density with its 15.7% and 1% rejection regions."""
    figure, (ax,) = create_figure()
    scores = np.linspace(0.1, 10, 500)
    density = stats.chi2.pdf(scores, 1)
    ax.plot(scores, density, color="k")
    for alpha, color in (0.157, "lightblue"), (0.01, "tab:red"):
        threshold = anomaly.chi2_threshold(1, alpha)
        label = f"P(score > {threshold:.2f}) = {alpha:.1%}"
        is_rejected = (scores > threshold).tolist()
        ax.fill_between(scores, density, where=is_rejected, fc=color, label=label)
        ax.axvline(threshold, color=color, linestyle="--")
    ax.set(title="Upper tail of chi-square(1)", xlabel="score", ylabel="density")
    ax.set(xlim=(0, 10), ylim=(0, 0.25))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def plot_scatter_matrix(path: Path, X: Array, is_outlier: Array) -> None:
    """Plot each pair of the iris columns, with histograms on the diagonal."""
    names = ["sepal length", "sepal width", "petal length", "petal width"]
    figure, axes = create_figure(4, 4, (8, 8), sharex="col")
    for (i, j), ax in zip(np.ndindex(4, 4), axes, strict=True):
        if i == j:
            values_by_class = [X[~is_outlier, j], X[is_outlier, j]]
            ax.hist(values_by_class, stacked=True, color=["0.4", "darkorange"])
            ax.set(yticks=[])
        else:
            draw_points(ax, X[:, j], X[:, i], is_outlier)
        ax.set(xlabel=names[j] if i == 3 else "", ylabel=names[i] if j == 0 else "")
    figure.legend(
        *axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=2
    )
    figure.savefig(path)


def plot_tolerance_ellipses(
    path: Path,
    X: Array,
    is_outlier: Array,
    fits: NamedFits,
    oracle_fit: anomaly.Gaussian,
) -> None:
    """Plot X with the 1% thresholds of `fits` and of the outlier-free `oracle_fit`."""
    figure, (ax,) = create_figure()
    draw_points(ax, X[:, 0], X[:, 1], is_outlier)
    draw_tolerance_ellipses(ax, fits)
    label, threshold = "MLE of the uncontaminated rows", oracle_fit.threshold(0.01)
    draw_ellipse(ax, oracle_fit, threshold, color="k", linestyle=":", label=label)
    ax.set(title="The outliers are masked under the MLE, and flagged under the MCD")
    ax.set(xlabel="column 0", ylabel="column 1")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def plot_distances(path: Path, X: Array, is_outlier: Array, fits: NamedFits) -> None:
    """Plot the robust against the classical Mahalanobis distances."""
    figure, (ax,) = create_figure()
    draw_points(
        ax, fits["MLE"].score(X) ** 0.5, fits["MCD"].score(X) ** 0.5, is_outlier
    )
    for name, draw_line in ("MLE", ax.axvline), ("MCD", ax.axhline):
        cutoff = fits[name].threshold(0.01, in_sample=True) ** 0.5
        label = f"{name}, 1% threshold"
        draw_line(cutoff, color=FIT_COLORS[name], linestyle="--", label=label)
    ax.set(title="Only the robust distance separates the outliers")
    ax.set(xlabel="classical distance (MLE)", ylabel="robust distance (MCD)")
    ax.legend()
    figure.savefig(path)


def plot_influence(
    path: Path, points: list[float], curves: dict[str, tuple[Array, InfluenceFunction]]
) -> None:
    """Plot the closed-form influence functions, and empirical values at `points`."""
    figure, (ax,) = create_figure()
    grid = np.linspace(-4.5, 4.5, 901)
    for name, (empirical, closed_form) in curves.items():
        (line,) = ax.plot(grid, [closed_form(x)[0] for x in grid], label=name)
        ax.plot(points, empirical, "o", color=line.get_color())
    ax.set(title="Influence functions: closed form (lines) and empirical (points)")
    ax.set(xlabel="contamination point x", ylabel="influence on the location estimate")
    ax.legend()
    figure.savefig(path)


def plot_score_distribution(
    path: Path, fit: anomaly.Gaussian, X: Array, is_outlier: Array
) -> None:
    """Plot the empirical survival function of the scores, and two null models."""
    figure, (ax,) = create_figure()
    scores = fit.score(X)
    draw_points(ax, scores, stats.rankdata(-scores) / len(scores), is_outlier)
    alphas = np.geomspace(1 / len(scores), 0.9)
    f_thresholds = [anomaly.f_threshold(fit.n, fit.rank, alpha) for alpha in alphas]
    ax.plot(f_thresholds, alphas, color=FIT_COLORS["MLE"], label="F (Gaussian rows)")
    thresholds = [fit.threshold(alpha) for alpha in alphas]
    ax.plot(thresholds, alphas, color=FIT_COLORS["MCD"], label="fit.threshold")
    ax.axhline(0.01, color="k", linestyle="--", label="alpha = 1%")
    ax.set(title="On skewed columns, the null distribution is a scaled chi-square")
    ax.set(xlabel="score", ylabel="upper-tail probability")
    ax.set(xscale="log", yscale="log", xlim=(0.5, 2 * scores.max()))
    ax.legend()
    figure.savefig(path)


def plot_alarms(
    path: Path, scores: Array, threshold: float, alarm_columns: dict[int, str]
) -> None:
    """Plot a control chart. `alarm_columns` maps row indices to column names."""
    figure, (ax,) = create_figure()
    ax.plot(scores, ".-", color="0.4", label="score")
    ax.axhline(threshold, color="k", linestyle="--", label="0.1% threshold")
    for column in dict.fromkeys(alarm_columns.values()):
        indices = [i for i in alarm_columns if alarm_columns[i] == column]
        ax.plot(indices, scores[indices], "o", markersize=8, label=f"alarm: {column}")
    ax.set(title="Control chart, with the largest contributor to each alarm")
    ax.set(xlabel="time (row index)", ylabel="score")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def animate_c_steps(
    path: Path, X: Array, is_outlier: Array, frames: Sequence[CStepFrame]
) -> None:
    """Animate each subset, with the ellipse that encloses the next subset."""

    def draw_frame(ax: Axes, frame: CStepFrame) -> None:
        title, subset, fit = frame
        x, y = X[subset].T
        ax.scatter(x, y, s=70, color="lightskyblue", label="current subset")
        draw_points(ax, X[:, 0], X[:, 1], is_outlier)
        draw_tolerance_ellipses(ax, {"MLE": anomaly.fit_mle(X)})
        cutoff = np.sort(fit.score(X))[len(subset) - 1]
        draw_ellipse(ax, fit, cutoff, color=FIT_COLORS["MCD"], label="next subset")
        ax.set(title=title, xlim=(-6, 8), ylim=(-6, 7))
        ax.legend(loc="upper right", ncols=2)

    save_animation(path, draw_frame, frames)


def animate_breakdown(path: Path, sorted_sample: Array) -> None:
    """Animate the mean and the median as the largest value increases to 1,000."""

    def draw_frame(ax: Axes, value: float) -> None:
        sample = np.append(sorted_sample[:-1], value)
        is_outlier = np.arange(len(sample)) == len(sample) - 1
        draw_points(ax, sample, np.zeros(len(sample)), is_outlier)
        mean, median = sample.mean(), np.median(sample)
        ax.axvline(mean, color=FIT_COLORS["MLE"], label=f"mean {mean:.2f}")
        ax.axvline(median, color=FIT_COLORS["MCD"], label=f"median {median:.2f}")
        ax.set(title=f"One of 20 values is replaced by {value:.0f}", yticks=[])
        ax.set_xscale("asinh")
        ticks = [-3, -1, 0, 1, 3, 10, 30, 100, 300, 1000]
        ax.set_xticks(ticks, labels=map(str, ticks))
        ax.set(xlim=(-3.5, 1300), xlabel="value (asinh scale)")
        ax.legend(loc="upper right")

    save_animation(path, draw_frame, np.geomspace(2, 1000, 16).tolist(), size=(7, 3))


def save_animation[Frame](
    path: Path,
    draw_frame: Callable[[Axes, Frame], None],
    frames: Sequence[Frame],
    size: tuple[float, float] = (7, 4.5),
) -> None:
    """Save a GIF with one image per element of `frames`, at 2 images per second."""
    figure, (ax,) = create_figure(size=size)
    writer = PillowWriter(fps=2)
    with writer.saving(figure, path, dpi=80):
        for frame in frames:
            ax.clear()
            draw_frame(ax, frame)
            writer.grab_frame()


# --------------------------------------------------------------------------------------
# Data
# --------------------------------------------------------------------------------------

# 100 simulated heights in cm, then 3 outliers: the first 3 heights plus 50.
HEIGHTS = """
184.822821 171.680715 174.631766 168.014352 174.932893 180.837859 162.397863 175.223143
154.739676 158.719153 176.956130 166.225962 158.543213 171.191081 160.818272 167.498626
146.170567 175.151336 170.880856 182.651085 158.288387 172.855052 175.438897 166.083525
166.630438 157.810890 185.782782 175.483561 173.256580 167.044541 173.456774 165.465421
188.836557 164.263660 155.595773 153.308809 158.865803 167.944315 177.179769 158.526796
167.437637 172.714571 174.042089 181.884083 176.866899 188.236109 169.692313 165.602931
174.023311 167.449458 185.571831 157.745086 174.696238 163.018848 178.853822 181.275907
164.002723 158.310106 155.865526 153.696632 186.011694 171.682608 180.913087 163.690823
166.936923 150.218831 170.751194 166.153292 170.375286 173.382313 159.921658 162.611114
160.214517 162.411189 163.128387 165.747024 188.713148 187.317887 176.852414 170.151134
179.238114 176.160530 177.874118 190.639985 152.009534 186.478136 161.087832 187.325691
163.183434 173.625654 177.268380 156.114084 177.976390 172.007660 185.998860 196.812441
153.416602 157.528513 169.575149 175.002672 234.822821 221.680715 224.631766
"""

# Each row is four measurements and a label. Label 0 is Fisher's (1936) versicolor and
# virginica. Label 1 is an injected Gaussian outlier, with the mean shifted by
# (1, -0.5, -1, 0.5), variances 0.3 and covariances 0.1. The first 84 rows are the
# training set.
IRIS = """
6.5,3.2,5.1,2,0 6.8114,2.4208,2.9956,1.8474,1 6.7,3.3,5.7,2.5,0 5.7,2.6,3.5,1,0
5.9,3,4.2,1.5,0 6.7,3.3,5.7,2.1,0 6,3,4.8,1.8,0 6.4,2.9,4.3,1.3,0 5.8,2.7,4.1,1,0
6.3,2.9,5.6,1.8,0 7.7,3,6.1,2.3,0 5.8,2.7,5.1,1.9,0 7.2123,1.8332,3.503,1.3041,1
6.4,3.2,4.5,1.5,0 5.5,2.3,4,1.3,0 6.5898,2.7012,4.1614,1.9679,1 6.8,3,5.5,2.1,0
7.3139,1.5844,3.3155,2.322,1 6.6,3,4.4,1.4,0 6.2,2.9,4.3,1.3,0 7.3,2.9,6.3,1.8,0
7.7,2.6,6.9,2.3,0 6.8,3.2,5.9,2.3,0 7.7,3.8,6.7,2.2,0 5.6,2.7,4.2,1.3,0
5.7,2.8,4.5,1.3,0 6.7,2.5,5.8,1.8,0 7.5531,3.0154,3.921,2.7749,1 6,3.4,4.5,1.6,0
6.4,2.8,5.6,2.2,0 6.3,2.5,5,1.9,0 7.4,2.8,6.1,1.9,0 5.2,2.7,3.9,1.4,0 6.1,3,4.9,1.8,0
5.6,2.9,3.6,1.3,0 7,3.2,4.7,1.4,0 5.7,3,4.2,1.2,0 5,2,3.5,1,0 5.9,3.2,4.8,1.8,0
6.4,2.8,5.6,2.1,0 6.1,2.6,5.6,1.4,0 5.7,2.8,4.1,1.3,0 6.4,2.7,5.3,1.9,0 6.5,3,5.5,1.8,0
7.3557,1.8424,4.0245,2.3857,1 6.9752,1.4543,3.5286,1.7119,1 6.422,2.8319,3.4022,2.0942,1
4.9,2.4,3.3,1,0 5.7,2.5,5,2,0 6.3,3.4,5.6,2.4,0 6,2.2,4,1,0 7.2,3,5.8,1.6,0
7.6,3,6.6,2.1,0 6.4,3.2,5.3,2.3,0 7.4318,2.545,3.5857,1.9876,1 7.2,3.6,6.1,2.5,0
6.3,3.3,6,2.5,0 6.8,2.8,4.8,1.4,0 6.3,2.8,5.1,1.5,0 7.766,2.0965,3.9776,2.7619,1
6.9,3.1,4.9,1.5,0 7.2716,2.4579,5.0865,2.8709,1 7.2,3.2,6,1.8,0 6.7,3.1,4.7,1.5,0
7.3368,2.3799,2.467,2.3297,1 5,2.3,3.3,1,0 6,2.7,5.1,1.6,0 6.2,2.8,4.8,1.8,0
5.6,3,4.1,1.3,0 5.5,2.4,3.7,1,0 5.4,3,4.5,1.5,0 5.6,3,4.5,1.5,0 4.9,2.5,4.5,1.7,0
6.9,3.2,5.7,2.3,0 6.8832,2.7082,3.3774,2.1082,1 5.1,2.5,3,1.1,0 6.2,3.4,5.4,2.3,0
6.7,3.1,5.6,2.4,0 5.6,2.8,4.9,2,0 6.5,3,5.8,2.2,0 6.3,3.3,4.7,1.6,0 6.1,2.9,4.7,1.4,0
6.7,3,5.2,2.3,0 6.9,3.1,5.1,2.3,0 6.6,2.9,4.6,1.3,0 6.9,3.1,5.4,2.1,0 6.7,3,5,1.7,0
6,2.2,5,1.5,0 5.8,2.6,4,1.2,0 7.9,3.8,6.4,2,0 5.8,2.8,5.1,2.4,0 6,2.9,4.5,1.5,0
6.1,2.8,4.7,1.2,0 6.2,2.2,4.5,1.5,0 7.1,3,5.9,2.1,0 7.7599,1.8082,3.7726,2.8024,1
6.3,2.5,4.9,1.5,0 7.7,2.8,6.7,2,0 5.5,2.6,4.4,1.2,0 6.4,3.1,5.5,1.8,0 6.7,3.1,4.4,1.4,0
5.5,2.4,3.8,1.1,0 6.5,3,5.2,2,0 6.9405,2.9841,3.122,2.6381,1 5.8,2.7,5.1,1.9,0
5.9,3,5.1,1.8,0 7.0054,1.9933,3.143,2.2926,1 5.6,2.5,3.9,1.1,0 5.8,2.7,3.9,1.2,0
7.5042,2.2366,4.3115,2.8161,1 6.3,2.7,4.9,1.8,0 6.3,2.3,4.4,1.3,0 6.5,2.8,4.6,1.5,0
5.7,2.9,4.2,1.3,0 6.5968,2.0723,4.4019,2.6705,1 5.5,2.5,4,1.3,0 6.1,2.8,4,1.3,0
6.1,3,4.6,1.4,0 7.4608,2.121,3.7012,2.1519,1 7.9603,2.3387,3.7053,1.4967,1
"""


# --------------------------------------------------------------------------------------
# Command line
# --------------------------------------------------------------------------------------

EXAMPLES = {
    # Basics
    "first": flag_outliers,
    "reference": run_reference,
    "heights": score_heights,
    "iris": compare_fits_on_iris,
    "masking": show_masking,
    # Theory
    "equivariance": check_equivariance,
    "textbook": compare_with_textbook,
    "skewed": fit_skewed_columns,
    "steps": trace_c_steps,
    "breakdown": measure_breakdown,
    "influence": measure_influence,
    # Recipes
    "monitor": monitor_pump,
    "two_faults": isolate_faults,
    "groups": fit_groups,
    "calibrate": calibrate_threshold,
    "missing_values": fit_missing_values,
    "spectra": fit_spectra,
    "detector": run_detector,
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the example named in `arguments`, or every example if none is named."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:15}{run.__doc__}" for name, run in EXAMPLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "name", nargs="?", choices=EXAMPLES, help="the example to run (default: all)"
    )
    parser.add_argument(
        "--plots", type=Path, metavar="DIRECTORY", help="save figures in DIRECTORY"
    )
    options = parser.parse_args(arguments)
    if options.plots:
        if not importlib.util.find_spec("matplotlib"):
            parser.error('--plots requires matplotlib: pip install ".[plot]"')
        options.plots.mkdir(parents=True, exist_ok=True)
    for name in [options.name] if options.name else EXAMPLES:
        print(f"== {name}. {EXAMPLES[name].__doc__}")
        EXAMPLES[name](options.plots)
        print()


if __name__ == "__main__":
    main()
