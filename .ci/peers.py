"""One interface to the MCD estimators of anomaly.py, scikit-learn and robustbase."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from harness import Array, time_call
from scipy import linalg

import anomaly

HAS_SKLEARN = importlib.util.find_spec("sklearn") is not None

# For each table in the input file, write the time in seconds, the mask of the raw
# subset, the mean and the Cholesky factor of the covariance, which is lower triangular
# when read in row-major order. A failed or singular fit writes NaN for all of them.
R_PROGRAM = """
library(robustbase)
arguments <- commandArgs(TRUE)
input <- file(file.path(arguments[1], "input"), "rb")
output <- file(file.path(arguments[1], "output"), "wb")
table_count <- as.integer(arguments[2])
n <- as.integer(arguments[3])
p <- as.integer(arguments[4])
nsamp <- if (arguments[5] == "True") "deterministic" else 500
min_duration <- as.numeric(arguments[6])
for (seed in seq_len(table_count)) {
  X <- matrix(readBin(input, "double", n * p), n, byrow = TRUE)
  times <- c()
  while (length(times) == 0 || sum(times) < min_duration) {
    set.seed(seed)
    start <- Sys.time()
    fit <- try(covMcd(X, nsamp = nsamp), silent = TRUE)
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  factor <- try(chol(fit$cov), silent = TRUE)
  failed <- inherits(factor, "try-error") || !is.null(fit$singularity)
  writeBin(if (failed) rep(NaN, 1 + n + p + p * p)
           else c(min(times), seq_len(n) %in% fit$best, fit$center, factor), output)
}
close(output)
"""


@dataclasses.dataclass
class TimedFit:
    """A fitted model, with its fitting time and the row indices of its raw subset."""

    seconds: float
    support: Array
    score: Callable[[Array], Array]
    flag: Callable[..., Array]  # The signature is that of anomaly.Gaussian.flag.


# An estimator takes tables of one shape and the `min_duration` of `time_call`. It
# returns one fit per table, or None where the fit failed.
type Fits = list[TimedFit | None]
type Estimator = Callable[[Sequence[Array], float], Fits]


def fit_anomaly(tables: Sequence[Array], min_duration: float, **options: Any) -> Fits:
    """Fit each table with `anomaly.fit_mcd`, passing it `options`."""
    fits: Fits = []
    for seed, X in enumerate(tables):
        call = functools.partial(anomaly.fit_mcd, X, rng=seed, **options)
        seconds, fit = time_call(call, min_duration)
        fits.append(TimedFit(seconds, fit.support, fit.score, fit.flag))
    return fits


def fit_textbook(tables: Sequence[Array], min_duration: float) -> Fits:
    """Fit each table with `anomaly.fit_mcd(textbook=True)`."""
    return fit_anomaly(tables, min_duration, textbook=True)


def fit_reference(tables: Sequence[Array], min_duration: float) -> Fits:
    """Fit each table with `anomaly.fast_mcd`, the reference implementation."""
    fits: Fits = []
    for seed, X in enumerate(tables):
        call = functools.partial(anomaly.fast_mcd, X, rng=seed)
        seconds, solution = time_call(call, min_duration)
        fits.append(make_chi2_fit(seconds, solution.support, solution.reweighted.score))
    return fits


def fit_sklearn(tables: Sequence[Array], min_duration: float) -> Fits:
    """Fit each table with `MinCovDet`, at the default h of the other estimators."""
    from sklearn.covariance import MinCovDet

    fits: Fits = []
    for seed, X in enumerate(tables):
        n, p = X.shape
        h = (n + p + 1) // 2
        model = MinCovDet(support_fraction=(h + 0.5) / n, random_state=seed)
        try:
            with warnings.catch_warnings(action="ignore"):
                seconds, _ = time_call(functools.partial(model.fit, X), min_duration)
        except Exception:  # Any failure of a peer is a result of the benchmark.
            fits.append(None)
        else:
            support = np.flatnonzero(model.raw_support_)
            fits.append(make_chi2_fit(seconds, support, model.mahalanobis))
    return fits


def fit_robustbase(
    tables: Sequence[Array], min_duration: float, deterministic: bool = False
) -> Fits:
    """Fit each table with `covMcd`: Fast-MCD, or DetMCD if `deterministic` is true."""
    n, p = tables[0].shape
    with tempfile.TemporaryDirectory() as directory:
        np.array(tables, dtype=float).tofile(Path(directory, "input"))
        program = Path(directory, "fit.R")
        program.write_text(R_PROGRAM)
        arguments = program, directory, len(tables), n, p, deterministic, min_duration
        command = ["Rscript", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            print(f"Rscript failed on {n} x {p}: {process.stderr}", file=sys.stderr)
            return [None] * len(tables)
        records = np.fromfile(Path(directory, "output")).reshape(len(tables), -1)
    fits: Fits = []
    for record in records:
        (seconds,), support_mask, mean, factor = np.split(record, [1, 1 + n, 1 + n + p])
        score = functools.partial(compute_scores, mean, factor.reshape(p, p))
        fit = make_chi2_fit(seconds, np.flatnonzero(support_mask), score)
        fits.append(fit if np.isfinite(record).all() else None)
    return fits


def compute_scores(mean: Array, lower_factor: Array, Y: Array) -> Array:
    """Return the squared Mahalanobis distance of each row of Y."""
    whitened = linalg.solve_triangular(lower_factor, (Y - mean).T, lower=True)
    return np.asarray((whitened**2).sum(axis=0))


def make_chi2_fit(
    seconds: float, support: Array, score: Callable[[Array], Array]
) -> TimedFit:
    """Return a fit that applies the chi-square threshold to new and fitted rows."""

    def flag_rows(Y: Array, alpha: float, in_sample: bool = False) -> Array:
        return score(Y) > anomaly.chi2_threshold(Y.shape[1], alpha)

    return TimedFit(seconds, support, score, flag_rows)


@functools.cache
def get_robustbase_version() -> str:
    """Return the version of robustbase, or "" if Rscript cannot load it."""
    if not shutil.which("Rscript"):
        return ""
    command = ["Rscript", "-e", "cat(format(packageVersion('robustbase')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def get_peers(include_detmcd: bool = True) -> dict[str, Estimator]:
    """Return the installed estimators of other libraries, by name."""
    estimators: dict[str, Estimator] = {}
    if HAS_SKLEARN:
        estimators["scikit-learn"] = fit_sklearn
    if get_robustbase_version():
        estimators["robustbase"] = fit_robustbase
        if include_detmcd:
            estimators["DetMCD"] = functools.partial(fit_robustbase, deterministic=True)
    return estimators


def get_estimators(include_detmcd: bool = True) -> dict[str, Estimator]:
    """Return the default fit of anomaly.py and then the installed peers, by name."""
    return {"anomaly.py": fit_anomaly, **get_peers(include_detmcd)}


def print_versions() -> None:
    """Print the version of each library, or that it is not installed."""
    not_installed = "is NOT INSTALLED, so its columns are omitted (see --help)"
    for name in "numpy", "scipy", "scikit-learn":
        is_installed = name != "scikit-learn" or HAS_SKLEARN
        print(name, importlib.metadata.version(name) if is_installed else not_installed)
    print("robustbase", get_robustbase_version() or not_installed)


def compute_log_determinant(X: Array, fit: TimedFit | None) -> float:
    """Return the log-determinant of the raw subset's covariance, with divisor h.

    Return NaN if the fit failed or has no raw subset, as for `covMcd` on one column.
    """
    if fit is None or not len(fit.support):
        return np.nan
    cov = np.atleast_2d(np.cov(X[fit.support].T, bias=True))
    return float(np.linalg.slogdet(cov)[1])
