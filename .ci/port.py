"""An independent Fast-MCD, which shows that the reference tests accept a correct port.

It shares no code with anomaly.py, and differs in its random generator, its linear
algebra and its result type. Run as a program, it reads its arguments from stdin and
writes its result to stdout as JSON, which is the protocol of the README's wrapper.
"""

import json
import random
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainc, gammaincinv

type Array = NDArray[Any]


class _SvdFit:
    """The MLE of some rows, factored by the SVD of the centred rows."""

    def __init__(self, rows: Array) -> None:
        self.row_count = len(rows)
        self.mean = rows.mean(axis=0)
        deviations = (rows - self.mean) / np.sqrt(self.row_count)
        self.cov = deviations.T @ deviations
        _, singular_values, axes = np.linalg.svd(deviations, full_matrices=False)
        self.tolerance = 1e-11 * abs(rows).max()
        is_nonzero = singular_values > self.tolerance
        self.sds = singular_values[is_nonzero]
        self.axes = axes[is_nonzero]
        self.null_axes = axes[~is_nonzero]
        self.rank = len(self.sds)
        # A lower rank wins. Equal ranks compare by the log pseudo-determinant.
        self.objective = self.rank, float(np.log(self.sds).sum())

    def compute_scores(self, X: Array) -> Array:
        """Return squared Mahalanobis distances, or inf for rows off the hyperplane."""
        deviations = X - self.mean
        scores: Array = ((deviations @ self.axes.T / self.sds) ** 2).sum(axis=1)
        residuals = abs(deviations @ self.null_axes.T)
        scores[(residuals > 100 * self.tolerance).any(axis=1)] = np.inf
        return scores

    def find_nearest(self, X: Array, h: int) -> Array:
        """Return the sorted indices of the h lowest scores, with arbitrary ties."""
        return np.sort(np.argpartition(self.compute_scores(X), h - 1)[:h])

    def apply_c_steps(self, X: Array, h: int, step_count: int) -> _SvdFit:
        fit = self
        for _ in range(step_count):
            fit = _SvdFit(X[fit.find_nearest(X, h)])
        return fit

    def export_scaled(self, factor: float) -> SimpleNamespace:
        """Return mean, cov times `factor`, and n, as JSON-serializable attributes."""
        cov = (factor * self.cov).tolist()
        return SimpleNamespace(mean=self.mean.tolist(), cov=cov, n=self.row_count)


def _compute_chi2_quantile(df: int, probability: float) -> float:
    return 2 * float(gammaincinv(df / 2, probability))


def _compute_consistency_factor(rank: int, fraction: float) -> float:
    quantile = _compute_chi2_quantile(rank, fraction)
    return fraction / float(gammainc(rank / 2 + 1, quantile / 2))


def _select_finalists(fits: list[_SvdFit]) -> list[_SvdFit]:
    """Return the fits with the ten lowest distinct objectives, in ascending order."""
    by_objective = {fit.objective: fit for fit in fits}
    return [by_objective[objective] for objective in sorted(by_objective)[:10]]


def _search_random_starts(
    X: Array, h: int, starts: int, generator: random.Random
) -> list[_SvdFit]:
    """Expand each random start to h rows, apply two C-steps, and select finalists."""
    n, p = X.shape
    rank = _SvdFit(X).rank
    fits = []
    for _ in range(starts):
        indices = generator.sample(range(n), h)
        for start_size in range(p + 1, h + 1):
            fit = _SvdFit(X[indices[:start_size]])
            if fit.rank >= rank:
                break
        fits.append(fit.apply_c_steps(X, h, 3))
    return _select_finalists(fits)


def _find_candidates(X: Array, h: int, starts: int, seed: int) -> list[_SvdFit]:
    """Return the fits to iterate to convergence, by the search that suits X's shape."""
    n, p = X.shape
    generator = random.Random(seed)
    group_size = max(300, 5 * p)
    if p == 1:
        ordered = np.sort(X, axis=0)
        windows = [_SvdFit(ordered[i : i + h]) for i in range(n - h + 1)]
        return _select_finalists(windows)[:1]
    if n <= 2 * group_size:
        return _search_random_starts(X, h, starts, generator)
    union_size = min(n, 5 * group_size)
    union = X[generator.sample(range(n), union_size)]
    group_count = union_size // group_size
    group_starts = -(-starts // group_count)
    fits = []
    for group in np.array_split(union, group_count):
        group_h = len(group) * h // n
        fits += _search_random_starts(group, group_h, group_starts, generator)
    union_h = union_size * h // n
    fits = _select_finalists([fit.apply_c_steps(union, union_h, 2) for fit in fits])
    return fits if n <= 5000 else fits[:1]


def _iterate_to_convergence(fit: _SvdFit, X: Array, h: int) -> _SvdFit:
    fit = fit.apply_c_steps(X, h, 1)
    next_fit = fit.apply_c_steps(X, h, 1)
    while next_fit.objective < fit.objective:
        fit = next_fit
        next_fit = fit.apply_c_steps(X, h, 1)
    return fit


def _validate_arguments(X: Array, h: int | None, starts: int) -> int:
    """Return h or its default. Raise ValueError if an argument is invalid."""
    if X.ndim != 2:
        raise ValueError(f"X must be 2-D, got shape {X.shape}")
    if not np.isfinite(X).all():
        raise ValueError(f"X must be finite, got {X[~np.isfinite(X)][0]}")
    n, p = X.shape
    min_h: int = (n + p + 1) // 2
    if n < p + 2:
        raise ValueError(f"X must have at least p + 2 = {p + 2} rows, got {n}")
    if h is not None and h not in range(min_h, n + 1):
        raise ValueError(f"h must be an integer from {min_h} to {n}, got {h}")
    if starts < 1:
        raise ValueError(f"starts must be at least 1, got {starts}")
    return min_h if h is None else h


def fast_mcd(
    X: Array, *, h: int | None = None, starts: int = 500, rng: int = 0
) -> SimpleNamespace:
    """Return the raw and reweighted MCD of X, as test_anomaly.py's contract states."""
    h = _validate_arguments(X, h, starts)
    n = len(X)
    if h == n:
        mle = _SvdFit(X).export_scaled(1)
        rows = list(range(n))
        return SimpleNamespace(raw=mle, reweighted=mle, support=rows, inliers=rows)

    candidates = _find_candidates(X, h, starts, rng)
    converged = [_iterate_to_convergence(fit, X, h) for fit in candidates]
    support = _select_finalists(converged)[0].find_nearest(X, h)
    raw = _SvdFit(X[support])
    rank = max(raw.rank, 1)
    raw_factor = _compute_consistency_factor(rank, h / n)
    cutoff = raw_factor * _compute_chi2_quantile(rank, 0.975)
    (inliers,) = np.nonzero(raw.compute_scores(X) <= cutoff)
    reweighted_factor = _compute_consistency_factor(rank, 0.975)
    return SimpleNamespace(
        raw=raw.export_scaled(raw_factor),
        reweighted=_SvdFit(X[inliers]).export_scaled(reweighted_factor),
        support=support.tolist(),
        inliers=inliers.tolist(),
    )


def handle_request(request: dict[str, Any]) -> SimpleNamespace:
    """Return the result of fast_mcd, or an error reply if an argument is invalid.

    Only validation gives an error reply. Any other exception propagates, so that the
    program exits with a nonzero status.
    """
    X = np.array(request["X"], dtype=float)  # also parses "NaN" and "Infinity"
    try:
        h = _validate_arguments(X, request["h"], request["starts"])
    except ValueError as error:
        return SimpleNamespace(error=str(error))
    return fast_mcd(X, h=h, starts=request["starts"], rng=request["rng"])


if __name__ == "__main__":
    reply = handle_request(json.load(sys.stdin))
    print(json.dumps(reply, default=vars, allow_nan=False))
