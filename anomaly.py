"""Gaussian anomaly detection at a stated false-alarm rate.

Fit a Gaussian to a table by maximum likelihood (MLE) if the rows are uncontaminated, or
by the Minimum Covariance Determinant (MCD) if they contain outliers. A row's score is
its squared Mahalanobis distance from the fit. The row is flagged if its p-value, the
probability that an uncontaminated row scores as high, is below the false-alarm rate.

Part I is the reference: the published method, for finite 2-D arrays. It stands alone.

    Normal                                        the Gaussian, its MLE and its score
    chi2_threshold, f_threshold, beta_threshold   quantiles of the null distributions
    nearest, concentrate, two_steps, converge     the C-step
    fast_mcd, Solution, consistency_factor        Fast-MCD and its result
    least_variance_run, search, nested_search     its three search strategies
    random_start, best                            initial subsets, and their selection
    breakdown_value                               the finite-sample breakdown point
    mean_influence, median_influence, mcd_influence, Influence    influence functions

>>> X = np.random.default_rng(0).normal(size=(200, 3))
>>> X[:40] += 6
>>> fit = fast_mcd(X).reweighted
>>> fit.score(np.array([[0, 0, 0], [0, 5, 0]])) > chi2_threshold(3, 0.01)
array([False,  True])

Part II adds data frames, missing values, ties and non-Gaussian scores. Most users need
its `outliers`, `fit_mcd` and `fit_mle`. It opens with its own list of names.

Notation: X has n rows and p columns, a subset has h rows, d is a score, A' is the
transpose of A, and G_k is the distribution function of chi-square(k). Outliers that
are not flagged are "masked", and uncontaminated rows that are flagged are "swamped".

Sources:
    "The paper": Rousseeuw and Van Driessen (1999), A fast algorithm for the minimum
        covariance determinant estimator
    Hotelling (1931), The generalization of Student's ratio
    Croux and Haesbroeck (1999), Influence function and efficiency of the minimum
        covariance determinant scatter matrix estimator
"""

import bisect
import functools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy import special
from scipy.linalg.blas import dtrsm  # pyright: ignore[reportAttributeAccessIssue]

__version__ = "0.5.0"
__all__ = [
    "Influence", "Normal", "Solution", "best", "beta_threshold", "breakdown_value",
    "chi2_threshold", "concentrate", "consistency_factor", "converge", "f_threshold",
    "fast_mcd", "least_variance_run", "mcd_influence", "mean_influence",
    "median_influence", "nearest", "nested_search", "random_start", "search",
    "two_steps",
]  # fmt: skip

type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]


# ======================================================================================
# Part I. The reference
#
# 1. The Gaussian
#
# The density of N(mean, cov) at a row x, and twice its negative logarithm, are
#
#     f(x) = exp(-d / 2) / sqrt((2 pi)^p det cov),  d = (x - mean)' cov^-1 (x - mean)
#     -2 log f(x) = d + log det cov + p log(2 pi)
#
# Only d depends on the row, so the less likely a row, the higher its score d. The MLE
# is the mean and cov that minimize the sum of -2 log f(x) over the rows.
# ======================================================================================

# Floating point cannot distinguish a variance of 0 from a very small one. A column is
# treated as linearly dependent on the preceding columns if its conditional variance,
# given those, is below this fraction of its marginal variance.
RANK_TOLERANCE = 1e-12

# This fraction is added to every variance, so that a singular cov has a Cholesky
# factor. It is far below RANK_TOLERANCE, because the conditional variance of a sum
# column accumulates the loading of all its summands.
DIAGONAL_LOADING = 1e-14

TINY = 1e-300  # replaces a scale of 0, so an sd below 1e-150 is treated as 0
MAX_MAGNITUDE = 1e100  # the square or the score of a larger value could overflow


@dataclass(frozen=True, eq=False)
class Normal:
    """The Gaussian N(`mean`, `cov`), estimated from `n` rows."""

    mean: Floats
    cov: Floats
    n: int
    limit: ClassVar[float] = MAX_MAGNITUDE  # exclusive bound on an input's magnitude

    @classmethod
    def mle(cls, X: ArrayLike) -> Self:
        """Return the maximum-likelihood estimate from the rows x of `X`.

        mean = sum x / n, and cov = sum (x - mean)(x - mean)' / n.

        Raise ValueError unless `X` is 2-D, with magnitudes below `limit`.
        """
        rows = _validate_table("X", X, cls.limit)
        n, _ = rows.shape
        origin = rows[0]  # so that a constant column has a variance of exactly 0
        shifted = rows - origin
        shifted_mean = shifted.sum(axis=0) / n
        centered = shifted - shifted_mean
        return cls(origin + shifted_mean, centered.T @ centered / n, n)

    def score(self, Y: ArrayLike) -> Floats:
        """Return d = (y - mean)' cov^-1 (y - mean) for each row y of `Y`.

        If cov = L L' and L z = y - mean, then d = |z|^2. A singular fit lies on a
        hyperplane, and a row off that hyperplane scores inf. Each z_j^2 sums to at most
        n over the fitted rows, so a row is off it if z_j^2 > n in a dependent column.

        Raise ValueError unless `Y` is 2-D, with p columns and magnitudes below `limit`.
        """
        rows = _validate_table("Y", Y, self.limit)
        _, p = rows.shape
        if p != self.mean.size:
            raise ValueError(f"Y must have {self.mean.size} columns, got {p}")
        L, is_dependent = self._cholesky
        # This is solve_triangular without its checks, which take longer than the solve.
        z = dtrsm(1, L, (rows - self.mean).T, lower=True)
        for j in np.flatnonzero(is_dependent):
            z[j] = np.where(abs(z[j]) > self.n**0.5, np.inf, 0)
        d: Floats = np.einsum("ji,ji->i", z, z)
        return d

    def log_det(self) -> float:
        """Return log det cov, the objective that the MCD minimizes.

        For a singular cov it is very low, but finite. So subsets on one hyperplane can
        be compared, and a subset that a distant row makes ill-conditioned does not win.
        """
        L, _ = self._cholesky
        return 2 * float(np.log(L.diagonal()).sum())

    def rank(self) -> int:
        """Return the dimension of the affine subspace that the fitted rows span."""
        _, is_dependent = self._cholesky
        return int(np.count_nonzero(~is_dependent))

    def is_singular(self) -> bool:
        """Return whether the fitted rows lie on a hyperplane."""
        return self.rank() < self.mean.size

    def cholesky(self) -> tuple[Floats, Mask]:
        """Return L with L L' = cov, and the mask of the linearly dependent columns.

        L_jj^2 is the conditional variance of column j given the preceding columns.
        """
        variances = self.cov.diagonal() + TINY
        L = np.linalg.cholesky(self.cov + np.diag(DIAGONAL_LOADING * variances))
        return L, L.diagonal() ** 2 < RANK_TOLERANCE * variances

    @functools.cached_property
    def _cholesky(self) -> tuple[Floats, Mask]:
        """The result of `cholesky`, computed once."""
        return self.cholesky()

    def scaled(self, c: float) -> Self:
        """Return N(mean, `c` cov)."""
        return replace(self, cov=c * self.cov)


# --------------------------------------------------------------------------------------
# 2. Null distributions of the score
#
# A threshold is the score that Gaussian rows exceed with probability alpha. Its
# distribution depends on whether the parameters are known, and on whether the row was
# fitted (Hotelling 1931). Each tail is inverted directly: 1 - alpha loses a small
# alpha.
# --------------------------------------------------------------------------------------

# A larger n changes the quantiles by less than the rounding error that it adds.
ASYMPTOTIC_ROW_COUNT = 1_000_000_000


def chi2_threshold(p: int, alpha: float) -> float:
    """Return the score that a row exceeds with probability `alpha`, given mean and cov.

    For a Gaussian row of `p` columns with known parameters, d ~ chi-square(p).

    Raise ValueError unless p is an integer >= 1 and 0 < alpha < 1.

    >>> round(chi2_threshold(1, 0.01), 4)
    6.6349
    """
    _check_integer("p", p, 1)
    return float(special.chdtri(p, _validate_alpha(alpha)))


def f_threshold(n: float, p: int, alpha: float) -> float:
    """Return the score that a new row exceeds with probability `alpha`.

    Under the MLE of `n` Gaussian rows with `p` columns, d (n-p) / (p (n+1)) follows
    F(p, n-p). Equivalently, x = (n+1) / (n+1+d) ~ Beta((n-p)/2, p/2).

    Raise ValueError unless n >= p + 1 >= 2 and 0 < alpha < 1.
    """
    n = min(n, ASYMPTOTIC_ROW_COUNT)
    x = _compute_beta_quantile(n, p, n - p, alpha)
    return (n + 1) * (1 - x) / max(x, TINY)


def beta_threshold(n: float, p: int, alpha: float) -> float:
    """Return the score that a fitted row exceeds with probability `alpha`.

    For one of the `n` Gaussian rows of an MLE with `p` columns, d / (n-1) follows
    Beta(p/2, (n-p-1)/2). Equivalently, x = 1 - d / (n-1) ~ Beta((n-p-1)/2, p/2).

    Raise ValueError unless n >= p + 2 >= 3 and 0 < alpha < 1.
    """
    n = min(n, ASYMPTOTIC_ROW_COUNT)
    x = _compute_beta_quantile(n, p, n - p - 1, alpha)
    return (n - 1) * (1 - x)


def _compute_beta_quantile(n: float, p: int, residual_df: float, alpha: float) -> float:
    """Return the alpha quantile of Beta(residual_df / 2, p / 2), for n rows."""
    _check_integer("p", p, 1)
    if not residual_df >= 1:
        raise ValueError(f"n must be at least {n - residual_df + 1} for {p=}, got {n=}")
    x = float(special.betaincinv(residual_df / 2, p / 2, _validate_alpha(alpha)))
    if math.isnan(x):
        raise ValueError(f"alpha must be at least 1e-50 for {n=}, {p=}, got {alpha=}")
    return x


# --------------------------------------------------------------------------------------
# 3. The C-step
#
# A concentration step maps a subset of h rows to one whose covariance determinant is no
# larger (Theorem 1 of the paper): fit the subset, and take the h rows of least score.
#
# Proof. Under the old fit, their scores sum to no more than the old subset's, which sum
# to h p. So the eigenvalues of old_cov^-1 new_cov average at most 1. By the inequality
# of arithmetic and geometric means their product, det new_cov / det old_cov, is at most
# 1. It is 1 only if the mean and the covariance have not changed.
# --------------------------------------------------------------------------------------


def nearest(X: Floats, fit: Normal, h: int) -> Indices:
    """Return the sorted indices of the `h` rows of `X` of least score under `fit`.

    Of rows with equal scores, the earlier ones are taken. Here and in the C-steps
    below, `X` is an array and `h` must be from 1 to n, which is not checked. They raise
    ValueError as `fit.score` does.
    """
    order = fit.score(X).argsort(stable=True)
    return np.sort(order[:h])


def concentrate(X: Floats, fit: Normal, h: int) -> Normal:
    """Return the result of one C-step: the MLE of the `h` rows of `X` nearest `fit`."""
    return fit.mle(X.take(nearest(X, fit, h), axis=0))


def two_steps(X: Floats, fit: Normal, h: int) -> Normal:
    """Return `fit` after two C-steps on `h` rows of `X`, which suffice to rank it."""
    return concentrate(X, concentrate(X, fit, h), h)


def converge(X: Floats, fit: Normal, h: int) -> Normal:
    """Return the fixed point of C-steps on `h` rows of `X`, starting from `fit`.

    The determinant must stop decreasing, since there are finitely many subsets.
    """
    fit = concentrate(X, fit, h)  # the initial fit may come from other rows
    while True:
        next_fit = concentrate(X, fit, h)
        if next_fit.log_det() >= fit.log_det():
            return fit
        fit = next_fit


# --------------------------------------------------------------------------------------
# 4. Fast-MCD
#
# The MCD is the fit of the h rows whose covariance has the least determinant. That is
# the product of the variances along the principal axes, so these rows occupy the least
# volume. Fast-MCD, from the paper, is a randomized search for them by C-steps from many
# initial subsets. It is likely, but not certain, to find the optimum.
#
# We could not check this against the paper's text. Its authors' programs, robustbase's
# rffastmcd.f ("the Fortran") and LIBRA's mcdcov.m, confirm the five constants of the
# search below, the exact fit and the order of the steps. Only the Fortran confirms the
# default h: LIBRA's is 0.75 n. The step numbers are unconfirmed. As far as those
# programs show, we depart in these points:
#
#   - Every covariance is divided by its row count. The paper divides by one less.
#   - Step 6 scales by Croux and Haesbroeck's consistency factor. The paper scales by
#     median(d) over the median of chi-square(p).
#   - Step 7 applies the consistency factor for 0.975. The paper applies none.
#   - A single column is reweighted like any other table. The paper stops at step 3.
#   - The paper stops at the first exact fit and reports its hyperplane. Here the search
#     continues inside it, and steps 6 and 7 use the rank for p. Rows off it score inf.
#   - A start is ranked after three fits of h rows: its own and two C-steps. The Fortran
#     ranks it after two.
#   - Starts are always random. The programs enumerate them in a very small table.
#   - A table is split into groups above 600 rows. The programs split it from 600.
#   - Above 60 columns a group has 5 p rows, so that its subsets are not singular.
#   - In a large table, the number of finalists and of their C-steps is left to the
#     program. Here they always converge: ten of them up to 5,000 rows, and one above.
#   - A singular start grows only to the rank of its table, and to h rows at most.
#
# Any h rows that are tied in one column are an exact fit, and win even if some are
# outliers. So this is unsuitable for a binary column, unlike Part II's default.
# --------------------------------------------------------------------------------------

DEFAULT_STARTS = 500
FINALIST_COUNT = 10  # the fits that pass from one stage to the next
GROUP_SIZE = 300
MAX_GROUP_COUNT = 5
LARGE_ROW_COUNT = 5000  # with more rows, only the best finalist is run to convergence
TRIM_LEVEL = 0.025  # the fraction of Gaussian rows that reweighting discards
COVERAGE = 1 - TRIM_LEVEL


class Solution(NamedTuple):
    """The result of `fast_mcd`.

    reweighted   the final estimate: the MLE of the inliers, times a consistency factor
    raw          the MLE of the support, times a consistency factor
    support      the sorted indices of the h rows of least determinant that were found
    inliers      the sorted indices of the rows that reweighting retains
    """

    reweighted: Normal
    raw: Normal
    support: Indices
    inliers: Indices


def fast_mcd(
    X: ArrayLike,
    *,
    h: int | None = None,
    starts: int = DEFAULT_STARTS,
    rng: int | Generator = 0,
    model: type[Normal] = Normal,
) -> Solution:
    """Return the raw and the reweighted MCD estimates of a table, found by Fast-MCD.

    X        an (n, p) table of finite numbers, with n >= p + 2
    h        the subset size, from (n + p + 1) // 2, the default, to n
    starts   the number of random initial subsets, at least 1
    rng      a seed or a generator for those subsets
    model    the class that fits and scores; a subclass can supply other arithmetic

    Raise ValueError if `X`, `h` or `starts` is outside those limits.
    """
    X = _validate_table("X", X, model.limit)
    n, p = X.shape
    _check_integer("the row count of X", n, p + 2)
    _check_integer("starts", starts, 1)
    rng = np.random.default_rng(rng)

    min_h: int = (n + p + 1) // 2  # Step 1
    h = min_h if h is None else h
    _check_integer("h", h, min_h, n)
    if h == n:  # Step 2
        fit = model.mle(X)
        all_rows = np.arange(n)
        return Solution(fit, fit, all_rows, all_rows)

    group_rows = max(GROUP_SIZE, 5 * p)
    if p == 1:  # Step 3
        finalists = [model.mle(least_variance_run(X, h))]
    elif n <= 2 * group_rows:  # Step 4
        finalists = search(X, h, starts, rng, model)
    else:  # Step 5
        finalists = nested_search(X, h, starts, rng, model, group_rows)
    if n > LARGE_ROW_COUNT:
        finalists = finalists[:1]
    converged = [converge(X, fit, h) for fit in finalists]
    best_fit = min(converged, key=model.log_det)
    support = nearest(X, best_fit, h)

    subset_fit = model.mle(X[support])
    rank = subset_fit.rank() or 1  # p unless the fit is exact; at rank 0, d is 0 or inf
    raw = subset_fit.scaled(consistency_factor(rank, h / n))  # Step 6
    inliers = np.flatnonzero(raw.score(X) <= chi2_threshold(rank, TRIM_LEVEL))  # Step 7
    reweighted = model.mle(X[inliers]).scaled(consistency_factor(rank, COVERAGE))
    return Solution(reweighted, raw, support, inliers)


def least_variance_run(X: Floats, h: int) -> Floats:
    """Return the `h` consecutive order statistics of least variance (step 3).

    That is the exact MCD of `X`, which must have shape (n, 1), with n / 2 < h <= n. Of
    windows whose variances are equal up to rounding, the lowest is taken.

    Since h > n / 2, every window contains the h-th value. Cumulative sums taken
    outwards from it never include a distant value outside the window, so nothing
    cancels.

    Raise ValueError unless `X` is 2-D and finite.
    """
    ordered = np.sort(_validate_table("X", X, math.inf), axis=0)
    pivot = h - 1
    z = ordered - ordered[pivot]
    powers = np.hstack([z, z**2])
    # Row i sums from the pivot to the end of window i, and from its start to the pivot.
    upper_sums = powers[pivot:].cumsum(axis=0)
    lower_sums = powers[pivot::-1].cumsum(axis=0)[::-1]
    window_count, _ = upper_sums.shape
    sums, square_sums = (lower_sums[:window_count] + upper_sums).T
    scatters = square_sums - sums**2 / h  # NaN after an overflow, which fmin ignores
    start = np.argmax(scatters <= np.fmin.reduce(scatters) * (1 + RANK_TOLERANCE))
    return ordered[start : start + h]


def search(
    X: Floats, h: int, starts: int, rng: Generator, model: type[Normal]
) -> list[Normal]:
    """Return the best fits after two C-steps from each random start (step 4).

    The parameters are those of `fast_mcd`, already validated.
    """
    rank = model.mle(X).rank()
    fits = [
        two_steps(X, random_start(X, h, rng, model, rank), h) for _ in range(starts)
    ]
    return best(fits)


def nested_search(
    X: Floats, h: int, starts: int, rng: Generator, model: type[Normal], group_rows: int
) -> list[Normal]:
    """Return the best fits of a search in disjoint groups, then their union (step 5).

    A group has at least `group_rows` rows. The other parameters are as for `search`.
    """
    n, _ = X.shape
    merged_size = min(n, MAX_GROUP_COUNT * group_rows)
    merged = X[rng.choice(n, merged_size, replace=False)]
    group_count = merged_size // group_rows
    group_starts = math.ceil(starts / group_count)
    fits = []
    for group in np.array_split(merged, group_count):
        group_h = len(group) * h // n
        fits += search(group, group_h, group_starts, rng, model)
    merged_h = merged_size * h // n
    return best([two_steps(merged, fit, merged_h) for fit in fits])


def random_start(
    X: Floats, h: int, rng: Generator, model: type[Normal], rank: int | None = None
) -> Normal:
    """Return the MLE of the `h` rows of `X` nearest to the fit of p + 1 random rows.

    If those rows are singular, more are drawn until they number `h`, or have the `rank`
    of `X`, which is computed unless given. `rng` and `model` are as for `search`.
    """
    n, p = X.shape
    rank = rank or model.mle(X).rank()
    order = rng.permutation(n)

    def fit_prefix(size: int) -> Normal:
        return model.mle(X[order[:size]])

    min_size = p + 1
    fit = fit_prefix(min_size)
    if fit.rank() < rank:  # the rank grows with the size, so bisection finds the least
        size = bisect.bisect_left(
            range(h), rank, lo=min_size, key=lambda size: fit_prefix(size).rank()
        )
        fit = fit_prefix(size)
    return concentrate(X, fit, h)


def best(fits: list[Normal]) -> list[Normal]:
    """Return the ten `fits` of least determinant, ascending and without duplicates."""
    _, order = np.unique([fit.log_det() for fit in fits], return_index=True)
    return [fits[i] for i in order[:FINALIST_COUNT]]


def consistency_factor(p: int, fraction: float) -> float:
    """Return the factor that makes a trimmed covariance consistent at the Gaussian.

    For the central `fraction` a of a Gaussian with `p` columns, it is a / G_{p+2}(q),
    where G_p(q) = a (Croux and Haesbroeck).

    Raise ValueError unless p is an integer >= 1 and 0 < fraction <= 1.

    >>> round(consistency_factor(2, 0.75), 8)
    1.85907512
    """
    _check_integer("p", p, 1)
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be in (0, 1], got {fraction}")
    a = float(fraction)
    q = special.chdtri(p, 1 - a)
    return a / float(special.chdtr(p + 2, q))


# --------------------------------------------------------------------------------------
# 5. Breakdown and influence
#
# Two measures of robustness, in closed form: the fraction of contamination that an
# estimator tolerates, and its sensitivity to contamination at one point. The MCD's
# influence function is from Croux and Haesbroeck.
# --------------------------------------------------------------------------------------


def breakdown_value(n: int, p: int, h: int) -> float:
    """Return the least fraction of replaced rows that can break down the raw MCD.

    For `n` rows, `p` columns and subsets of `h` rows, it is min(n - h + 1, h - p) / n.
    With n - h + 1 distant rows, every subset contains one. With h - p copies of one
    row, h rows lie on a hyperplane. It assumes that no p + 1 original rows do.

    Raise ValueError unless p and h are integers with 1 <= p < h <= n.

    >>> breakdown_value(20, 1, 11)
    0.5
    """
    _check_integer("p", p, 1)
    _check_integer("h", h, p + 1, n)
    return min(n - h + 1, h - p) / n


class Influence(NamedTuple):
    """The change in `mean` and in `cov` per unit of contamination at one point."""

    mean: Floats
    cov: Floats


def mean_influence(x: ArrayLike) -> Floats:
    """Return the influence function of the mean at N(0, I): the point `x`, unbounded.

    Raise ValueError unless `x` is a finite scalar or vector.
    """
    return _validate_vector("x", x)


def median_influence(x: ArrayLike) -> Floats:
    """Return the influence function of the column medians at N(0, I), at the point `x`.

    It is sign(x) sqrt(pi / 2). Raise ValueError unless `x` is a finite scalar or
    vector.
    """
    signs: Floats = np.sign(_validate_vector("x", x))
    return signs * math.sqrt(math.pi / 2)


def mcd_influence(x: ArrayLike, fraction: float = 0.5) -> Influence:
    """Return the influence functions of the raw MCD at N(0, I), at the point `x`.

    With a = `fraction` = h / n, G_p(q) = a, P2 = G_{p+2}(q), P4 = G_{p+4}(q),
    b2 = (P4 / P2 - 1) / p, and J = 1 if |x|^2 <= q and 0 otherwise:

        mean:  J x / P2
        cov:   J x x' / P4 + (b2 J |x|^2 / P4 + (q/p)(a - J) / P2 - 1) I

    This is Croux and Haesbroeck's formula, simplified. They divide by b1 - p b2, in
    which b1 = P4 / P2, so the divisor is 1. Both functions are bounded, except at a
    fraction of 1, which is the MLE.

    Raise ValueError unless `x` is a finite scalar or vector and 0 < fraction <= 1.
    """
    x = _validate_vector("x", x)
    p = x.size
    a = float(fraction)
    identity = np.eye(p)
    if a == 1:
        return Influence(x, np.outer(x, x) - identity)
    P2 = a / consistency_factor(p, a)
    q = chi2_threshold(p, 1 - a)
    P4 = special.chdtr(p + 4, q)
    b2 = (P4 / P2 - 1) / p
    J = math.hypot(*x) <= math.sqrt(q)
    Jx = J * x
    diagonal = b2 * (Jx @ Jx) / P4 + q / p * (a - J) / P2 - 1
    return Influence(Jx / P2, np.outer(Jx, Jx) / P4 + diagonal * identity)


# --------------------------------------------------------------------------------------
# 6. Argument validation
#
# Each function raises a ValueError that names the parameter, the requirement and the
# value. Those named _validate_* also return the argument, converted to float64.
# --------------------------------------------------------------------------------------


def _check_integer(
    name: str, value: float, low: int, high: float = math.inf, alternative: str = ""
) -> None:
    """Raise ValueError unless value is an integer from low to high."""
    if not (isinstance(value, (int, np.integer)) and low <= value <= high):
        raise ValueError(
            f"{name} must be an integer "
            + (f"from {low} to {high}" if high < math.inf else f"of at least {low}")
            + f"{alternative}, got {value!r:.80}"
        )


def _validate_alpha(alpha: float) -> float:
    """Return alpha as a float64, since scipy would follow a float32's precision."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be strictly between 0 and 1, got {alpha}")
    return float(alpha)


def _validate_table(name: str, X: ArrayLike, limit: float) -> Floats:
    """Return X as a 2-D array whose magnitudes are all below limit."""
    table = np.asarray(X, dtype=float)
    if table.ndim != 2:
        raise ValueError(f"{name} must be 2-D, got shape {table.shape}")
    largest = abs(table).max(initial=0)  # NaN if any value is NaN
    if not largest < limit:
        raise ValueError(
            f"{name} must be finite"
            + (f", with magnitudes below {limit}" if limit < math.inf else "")
            + f", got {largest}"
        )
    return table


def _validate_vector(name: str, x: ArrayLike) -> Floats:
    """Return a copy of x as a finite 1-D array."""
    vector = np.array(x, dtype=float, ndmin=1)
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise ValueError(f"{name} must be a vector of finite numbers, got {x!r:.80}")
    return vector


# ======================================================================================
# Part II. The estimator for real tables
#
#     outliers(X, alpha)     the mask of the outliers in X
#     fit_mle(X)             a Gaussian, for uncontaminated rows
#     fit_mcd(X)             a Gaussian, for rows that contain outliers
#     fit.score, .pvalue, .threshold, .flag, .explain, .impute, .to_dict
#     merge, from_dict, c_step, empirical_breakdown, empirical_influence
#
# `fit_mcd(X, textbook=True)` runs Part I's Fast-MCD. The default fit has five stages:
#
#   1. Regularization for ties (section 12). A matrix D is added to every subset's
#      covariance, so that tied values do not form an exact fit. The regularized C-step
#      is from Boudt and others (2020). The formula for D is ours.
#   2. Coordinatewise screening (13). A row with an extreme value in any one column is
#      excluded from the subset, even if the determinant prefers it. This is ours.
#   3. The subset search (13). The objective and the C-step are the paper's. The
#      projection-pursuit starts, the removal of separated clusters and the successive
#      elimination of candidates are ours.
#   4. Iterated reweighting (14). The F and Beta null distributions after one
#      reweighting step are from Cerioli (2010). Iterating the step is ours.
#   5. A null distribution for non-Gaussian scores (14). If the inliers fail tests of
#      skewness and kurtosis, a scaled chi-square is matched to the moments of their
#      scores, and raises the threshold. This is ours.
#
# Both fits use every observed value of an incomplete table: the MLE by EM, and the MCD
# by stochastic EM around the complete-data fit.
#
# The sections follow the data: input (7), linear algebra (8), the fitted model (9),
# missing values (10), the MLE (11), the default MCD (12 to 14), the MCD of an
# incomplete table (15), fit_mcd (16), column contributions (17), merging and
# serialization (18), and empirical robustness (19).
#
# Further sources:
#     Cerioli (2010), Multivariate outlier detection with high-breakdown estimators
#     Boudt, Rousseeuw, Vanduffel and Verdonck (2020), The minimum regularized
#         covariance determinant estimator
#     Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data via the
#         EM algorithm
# ======================================================================================

import itertools
import numbers
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import field, fields
from typing import Any, cast

from numpy.random import BitGenerator, SeedSequence

__all__ += [
    "MCD", "ExactFitWarning", "Gaussian", "c_step", "empirical_breakdown",
    "empirical_influence", "fit_mcd", "fit_mle", "from_dict", "merge", "outliers",
]  # fmt: skip

type Seed = int | list[int] | SeedSequence | BitGenerator | Generator | None
type Names = tuple[str | int, ...] | None
type Data = Any  # an array, a data frame, a sequence of rows or a mapping of columns
type _RawArray = NDArray[Any]  # an array whose elements may not be numbers


# --------------------------------------------------------------------------------------
# 7. Input
#
# Users hold tables in many containers, and the columns of a labelled one can come in
# any order. Labelled data are read column by column, by name, through duck typing, so
# that no data-frame library is imported. Anything else is passed to np.asarray.
# --------------------------------------------------------------------------------------

_PCA_ADVICE = ". Fit a few principal components in place of the columns"
_MAX_LISTED_ITEMS = 5  # in a message

# The labels that an unnamed pandas index gets in a CSV file, as pandas, polars and
# pyarrow read it, and in a Parquet file. The last alternative is the empty label.
_INDEX_LABEL_PATTERN = r"Unnamed: 0(\.\d+)?|__index_level_\d+__|"
_NUMERAL_PATTERN = r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*"


class _Table(NamedTuple):
    """Input converted to float64. The values may be the caller's, so never write."""

    values: Floats  # (n, p), NaN where missing
    columns: Names
    is_single_row: bool  # whether the input was one row, given as a 1-D sequence

    def match_shape[T: np.generic](self, results: NDArray[T]) -> NDArray[T]:
        """Return the results per row, or the only result if the input was 1-D."""
        return results[0] if self.is_single_row else results


def _read_table(X: Data, names: Names = None, p: int = 0) -> _Table:
    """Return X as float64. If a fit's names or width p are given, X must have them."""
    X = _unwrap_container(X)
    if hasattr(type(X), "to_frame"):
        X = _convert_series(X, names, p)
    elif isinstance(X, Sequence):
        X = _convert_rows(X)
    labels = _get_labels(X)
    if labels:
        names = names or _exclude_index_labels(X, labels)
        values = _select_columns(X, labels, names)
        if names == tuple(range(p)):  # default labels are positions, so none is extra
            positions = map(_normalize_label, labels)
            extra = tuple(j for j in positions if isinstance(j, int) and j not in names)
            if not np.isnan(_select_columns(X, labels, extra)).all():
                raise ValueError(
                    f"Y must have the fit's {p} columns, got {p + len(extra)}"
                )
    else:
        values = _convert_to_array(X)
        first = next(values.flat, 0)
        if (
            values.ndim < 2
            and not np.isscalar(first)
            and _convert_element(first) is None
        ):
            raise ValueError(
                "the table must be an array, a data frame, a dict of columns or a list "
                f"of numeric rows, got {type(X).__name__}"
                + (f" of {type(first).__name__}" if values.ndim else "")
                + ". Convert it to one, such as by list(X), X.toarray(), X.collect() "
                "or dataclasses.asdict(row)"
            )
    if values.ndim > 2:
        raise ValueError(f"the table must be 1-D or 2-D, got shape {values.shape}")

    row_ndim = 1 if labels or p > 1 else 0  # otherwise a 1-D array is a column
    is_single_row = values.ndim <= row_ndim and values.size > 0
    if values.ndim < 2:
        values = values.reshape(-1, values.size if is_single_row else p or 1)
    _, width = values.shape
    if p not in (0, width):
        raise ValueError(f"Y must have the fit's {p} columns, got {width}")
    if values.dtype.kind not in "biuf":
        values = _stack_numeric_columns([*values.T], names)
    return _Table(values.astype(np.float64, copy=False), names, is_single_row)


def _unwrap_container(X: Data) -> Data:
    """Return an xarray or a Dask collection in memory, and a namedtuple as a dict."""
    container = type(X)  # a frame's instance attributes include its columns
    if hasattr(container, "to_masked_array"):
        return X.to_pandas()
    if hasattr(container, "compute"):  # np.asarray would lose a mask
        return X.compute()
    return X._asdict() if hasattr(container, "_asdict") else X


def _convert_rows(rows: Sequence[Data]) -> Data:
    """Return labelled rows as a dict of columns, and masked rows as a masked array."""
    row_by_type = {type(row): row for row in rows}
    has_labels = {
        hasattr(_unwrap_container(row), "keys") for row in row_by_type.values()
    }
    if True not in has_labels:
        return np.ma.array(rows) if np.ma.MaskedArray in row_by_type else rows
    if False in has_labels:
        raise ValueError(
            "all rows or none must have labels, got rows of the types "
            + _format_list([row_type.__name__ for row_type in row_by_type])
        )
    records = [dict(_unwrap_container(row)) for row in rows]
    labels = dict.fromkeys(itertools.chain(*records))
    return {label: [record.get(label) for record in records] for label in labels}


def _convert_series(series: Data, names: Names, p: int) -> Data:
    """Return a Series as a labelled row if it can be one for the fit, or a column."""
    values = _convert_to_array(series)
    if values.ndim != 1:
        raise ValueError(f"a Series must be 1-D, got nested shape {values.shape}")
    if names and hasattr(series, "index") and names != (series.name,):
        first_labels = tuple(series.index[:2])
        if p > 1 or first_labels == names or str in map(type, first_labels):
            return series
    return values if p > 1 or series.name in (None, "") else {series.name: values}


def _get_labels(X: Data) -> list[Hashable]:
    """Return the keys for which X[key] is a column, or one value of a single row."""
    if isinstance(X, (np.ndarray, np.void)):
        return list(X.dtype.names or ())
    if not hasattr(X, "__len__") or hasattr(X, "toarray"):  # lazy, or sparse
        return []
    if hasattr(X, "keys"):
        return list(X.keys())
    return list(getattr(X, "column_names", getattr(X, "columns", ())))


def _normalize_label(label: Hashable) -> str | int:
    """Return the label as a str or an int, which JSON can represent."""
    return int(label) if isinstance(label, (int, np.integer)) else str(label)


def _exclude_index_labels(X: Data, labels: list[Hashable]) -> tuple[str | int, ...]:
    """Return the column names of X, without any in which pandas stored its index."""
    schema = getattr(X, "schema", None)
    metadata = getattr(schema, "pandas_metadata", None) or {}
    return tuple(
        _normalize_label(label)
        for label in labels
        if label not in metadata.get("index_columns", ())
        and not re.fullmatch(_INDEX_LABEL_PATTERN, f"{label}")
    )


def _select_columns(
    X: Data, labels: list[Hashable], names: tuple[str | int, ...]
) -> _RawArray:
    """Return the named columns of X as one array, which is 1-D for a single row."""
    available = tuple(map(_normalize_label, labels))
    counts = Counter(available)
    for name in names:
        if counts[name] != 1:
            raise ValueError(
                f"column {name!r:.80} must occur once in the table, but is "
                + ("repeated" if counts[name] else "missing")
            )
    dtypes = {*np.ravel(getattr(X, "dtypes", ()))}
    if available == names and dtypes == {np.dtype(float)}:
        return np.asarray(X)  # a pandas frame of float64 needs no copy

    label_by_name = dict(zip(available, labels, strict=True))
    selected = [_unwrap_container(X[label_by_name[name]]) for name in names]
    indexes = [column.index for column in selected if hasattr(column, "iloc")]
    for first, second in itertools.pairwise(indexes):
        if not first.equals(second):
            raise ValueError(
                f"the columns must have equal indexes, got {first!r:.80} and "
                f"{second!r:.80}"
            )
    columns = list(map(_convert_to_array, selected))
    for name, column in zip(names, columns, strict=True):
        if column.shape != columns[0].shape[:1]:
            raise ValueError(
                f"column {name!r:.80} must be 1-D, with the shape "
                f"{columns[0].shape[:1]}, got {column.shape}"
            )
    return _stack_numeric_columns(columns, names)


def _convert_to_array(X: Data) -> _RawArray:
    """Return X as an array, with NaN for each masked or null element."""
    try:
        values = np.asarray(X)
    except ValueError as error:
        raise ValueError(f"the rows must have equal lengths: {error!s:.200}") from error
    if values.dtype.kind in "SUc":  # one such element makes numpy convert a whole list
        values = np.asarray(X, dtype=object)
    is_missing = np.asarray(X.is_null() if hasattr(X, "is_null") else np.ma.getmask(X))
    if is_missing.any() and values.dtype.kind not in "mM":  # dates are rejected later
        return np.where(is_missing, np.nan, values)
    return values


def _stack_numeric_columns(columns: list[_RawArray], names: Names) -> Floats:
    """Return the columns as a float64 table, or raise for each non-numeric one."""
    problems = []
    for j, column in enumerate(columns):
        if column.dtype.kind in "biuf":
            continue
        values: list[Data] = list(map(_convert_element, column.flat))
        columns[j] = np.reshape(values, column.shape)
        if None in values:
            # One unparsable value makes a CSV reader return its entire column as text.
            invalid = np.flatnonzero(np.equal(values, None))
            i = min(
                invalid,
                key=lambda i: bool(re.fullmatch(_NUMERAL_PATTERN, f"{column.flat[i]}")),
            )
            value = column.flat[i]
            kind = "text" if isinstance(value, (str, bytes)) else type(value).__name__
            location = f"row {i}, column {_format_column(names, j)}"
            problems.append(f"{location} holds {kind} ({value!s:.30})")
    if problems:
        raise ValueError(
            f"the table must be real numbers, but {_format_list(problems)}: convert or "
            "drop each such column"
        )
    return np.array(columns, dtype=float).T


def _convert_element(value: object) -> object:
    """Return the value if it is a real number, NaN if it is missing, or else None."""
    if isinstance(value, int) and value.bit_length() >= 1024:  # overflows a float
        return math.inf
    if isinstance(value, (complex, np.complexfloating, np.timedelta64)):
        return None
    if isinstance(value, (float, numbers.Number, np.bool_)):
        return value
    return math.nan if type(value).__name__ in ("NoneType", "NAType") else None


def _format_column(names: Names, j: int | np.integer) -> str:
    """Return the name of column j for a message, or its index if it has no name."""
    return f"{names[j]!r:.40}" if names else f"{j}"


def _format_list(items: Sequence[object]) -> str:
    """Return the first few items, and the count of the others, for a message."""
    shown = ", ".join(f"{item!s:.120}" for item in items[:_MAX_LISTED_ITEMS])
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return f"{shown} and {omitted_count} more" if omitted_count > 0 else shown


def _drop_empty_columns(table: _Table) -> _Table:
    """Return the table without any named column that has no observed value."""
    X, names, _ = table
    if not (names and np.isnan(X[:1]).any()):  # one row suffices for most tables
        return table
    is_used = ~np.isnan(X).all(axis=0)
    return _Table(X[:, is_used], tuple(itertools.compress(names, is_used)), False)


def _has_finite_sum(X: Floats) -> bool:
    """Return whether the sum of X is finite, which rules out any NaN or inf."""
    return math.isfinite(np.einsum("ij->", X))


def _apply_mask(X: Floats, mask: Mask, axis: int = 0) -> Floats:
    """Return the rows or columns in the mask, without a copy if that is all of X."""
    return X if mask.all() else X.compress(mask, axis)


def _expand_mask(rows: Mask, subset: Mask) -> Mask:
    """Return a mask over X[rows] as a mask over X."""
    expanded = rows.copy()
    expanded[rows] = subset
    return expanded


def _check_shape(n: int, p: int, min_residual_df: int) -> None:
    """Raise ValueError unless p >= 1 and n - p >= min_residual_df."""
    if not (n and p):
        raise ValueError(f"X must not be empty, got {n} rows and {p} columns")
    if n - p < min_residual_df:
        raise ValueError(
            f"X must have at least {p + min_residual_df} rows for {p} columns, got {n}"
            + (_PCA_ADVICE if n < p else "")
        )


# --------------------------------------------------------------------------------------
# 8. Linear algebra and numerical rank
#
# Part I's arithmetic squares the data, which limits their range and halves their
# precision. This section computes the same MLE and score at any scale and rank. It uses
# Cholesky where that is accurate, and otherwise QR with a rank-revealing Gram-Schmidt
# pass. These factorizations are standard, and the tolerances are ours.
#
# A "root" of a covariance is any matrix with cov = root' root, and its "factor" is the
# upper triangular root. A column is "dependent" if it is an affine function of the
# preceding columns, up to rounding. It then defines a linear "constraint" on the rows,
# and its row of the factor is zero. The rank is the number of independent columns.
# --------------------------------------------------------------------------------------

_RELATIVE_TOLERANCE = 1e-14  # float64 has 16 digits; variation in the last two is noise
# A residual of this many rounding tolerances is a violation.
_CONSTRAINT_TOLERANCE = 100
_MIN_SQUARABLE = 1e-100  # a magnitude whose square is far from underflow
_MIN_SINGULAR_VALUE = 1e-6  # of rows of unit norm; far above their rounding error
# Squaring a condition number of this size leaves 10 digits.
_MAX_CONDITION_NUMBER = 1000
_CHOLESKY_LOADING = 1e-12  # lets Cholesky factor a singular matrix in whitened units
_BLOCK_ELEMENT_COUNT = 65_536  # a block of this size stays in the processor's cache
_MIN_BLOCK_ROWS = 1024  # matrix products are slow on fewer rows
_INVERSE_GOLDEN_RATIO = (
    0.6180339887498949  # its multiples mod 1 are a low-discrepancy sequence
)


def _split_into_blocks(n: int, p: int, min_rows: int = _MIN_BLOCK_ROWS) -> list[slice]:
    """Return slices that split n rows of p elements into cache-sized blocks."""
    size = max(_BLOCK_ELEMENT_COUNT // p, min_rows)
    return [slice(i, i + size) for i in range(0, n, size)]


def _center_blocks(X: Floats, center: Floats) -> Iterator[tuple[slice, Floats]]:
    """Yield the slice of each block of rows, and the transpose of X[slice] - center."""
    for rows in _split_into_blocks(*X.shape):
        yield rows, (X[rows] - center).T


def _subsample_rows[T: np.generic](X: NDArray[T], max_size: int) -> NDArray[T]:
    """Return a stratified subsample: one row per stratum, at an aperiodic offset."""
    n = len(X)
    stratum_size = math.ceil(n / max_size)
    if stratum_size <= 1:
        return X
    strata = np.arange(n // stratum_size)
    indices = (strata + strata * _INVERSE_GOLDEN_RATIO % 1) * stratum_size
    return X.take(indices.astype(int), axis=0)


def _sum_squares(A: Floats) -> Floats:
    """Return the squared Euclidean norm of each column."""
    squares: Floats = np.einsum("ij,ij->j", A, A)
    return squares


def _compute_norms(A: Floats) -> Floats:
    """Return the Euclidean norm of each column, without overflow and at least TINY."""
    return np.asarray(np.hypot.reduce(A, axis=0, initial=TINY))


def _normalize_rows(A: Floats) -> Floats:
    """Return each row scaled to unit norm."""
    return (A.T / _compute_norms(A.T)).T


def _prepend_ones(X: Floats) -> Floats:
    """Return the rows (1, x)."""
    return np.insert(X, 0, 1, axis=1)


def _compute_mle(X: Floats, added_root: Floats | None = None) -> Gaussian:
    """Return Normal.mle(X) at any rank and scale, by the fastest accurate method.

    added_root' added_root is added to the cov before the rank is determined, since the
    addition can remove a constraint. For a single row X, it is the entire cov.
    """
    root = X[:0] if added_root is None else added_root
    with np.errstate(all="ignore"):  # an overflow fails Cholesky's accuracy test
        return _compute_mle_by_cholesky(X, root) or _compute_mle_by_qr(X, root)


def _compute_mle_by_cholesky(X: Floats, added_root: Floats) -> Gaussian | None:
    """Return the result of _compute_mle from one pass of sums, or None if inaccurate.

    Each column has an error bound with three terms: cancellation, underflow and the
    rounding of its mean. The fit is accepted if every bound is below 1 after whitening.
    """
    n, p = X.shape
    origin = X[0]  # sums about 0 would cancel in a column with a large offset
    sums = np.zeros(p)
    products = n * added_root.T @ added_root
    for _, block in _center_blocks(X, origin):
        _, size = block.shape
        sums += block @ np.ones(size)  # faster than a sum along short rows
        products += block @ block.T
    shift = sums / n
    products /= n
    mean = origin + shift
    cov = products - np.outer(shift, shift)

    error_bounds = np.sqrt(products.diagonal()) / _MAX_CONDITION_NUMBER + _MIN_SQUARABLE
    error_bounds += _CONSTRAINT_TOLERANCE * _RELATIVE_TOLERANCE * abs(mean)
    try:
        fit = Gaussian(mean, np.linalg.cholesky(cov).T, n, None, "mle")
        whitened_errors = abs(fit._whitener.T) * error_bounds
    except np.linalg.LinAlgError:
        return None
    return fit if whitened_errors.max() < 1 else None


def _compute_mle_by_qr(X: Floats, added_root: Floats) -> Gaussian:
    """Return the result of _compute_mle by QR, which is slower but squares nothing.

    The triangular factor of the rows (1, x) is sqrt(n) [[1, mean], [0, a root of cov]].
    """
    n, _ = X.shape
    origin = X[0]
    R = np.insert(added_root * math.sqrt(n), 0, 0, axis=1)
    for _, block in _center_blocks(X, origin):
        stack = np.vstack([R, _prepend_ones(block.T)])
        R = np.linalg.qr(stack, mode="r")
    R /= R[0, 0]
    return _factor_by_gram_schmidt(origin + R[0, 1:], R[1:, 1:], n)


def _compute_tolerances(mean: Floats, root: Floats) -> Floats:
    """Return each column's rounding tolerance: the sd that rounding alone can cause."""
    tolerances: Floats = _RELATIVE_TOLERANCE * np.hypot(mean, _compute_norms(root))
    return tolerances + TINY


def _factor_by_gram_schmidt(mean: Floats, root: Floats, n: int) -> Gaussian:
    """Return the Gaussian whose cov is root' root. Every rank deficiency is found here.

    In units of its rounding tolerance, each column is regressed on the preceding
    independent columns. It is dependent if the norm of the residual is no more than the
    norm of the coefficients, which is the rounding error of the regression's terms.
    """
    k, p = root.shape
    tolerances = _compute_tolerances(mean, root)
    if not np.isfinite(tolerances).all():
        raise ValueError(
            "the range of each column of X must fit in float64, got inf in column "
            f"{np.isfinite(tolerances).argmin()}"
        )
    columns = root / tolerances
    columns *= _sum_squares(columns) > 1  # a constant column has no slopes either
    augmented = np.hstack([columns.T, np.eye(p)])  # a residual, then its coefficients
    factor = np.zeros((p, p))
    for j, row in enumerate(augmented):
        residual = row[:k]
        coefficients = row[k:]
        preceding = augmented[:j]  # their residuals are orthonormal, or zero
        for _ in range(2):  # reorthogonalization corrects the first pass's rounding
            slopes = preceding[:, :k] @ residual
            factor[:j, j] += slopes
            row -= slopes @ preceding
        norm = math.sqrt(residual @ residual)
        if norm > math.sqrt(coefficients @ coefficients):
            factor[j, j] = norm
            row /= norm
        else:
            row.fill(0)
    return Gaussian(mean, factor * tolerances, n, None, "mle")


def _compute_whitener(fit: Gaussian) -> Floats:
    """Return W, (p, p), so that the first `rank` entries of W' (y - mean) are N(0, I).

    Each further entry is the residual of one constraint, in units of the largest
    residual that rounding can explain.
    """
    if not fit._is_singular:
        return np.linalg.inv(fit.factor)
    is_dependent = fit._is_dependent
    tolerances = np.diag(_compute_tolerances(fit.mean, fit.factor))
    inverse = np.linalg.inv(fit.factor + tolerances * is_dependent)
    constraints = inverse[:, is_dependent]
    constraints /= _CONSTRAINT_TOLERANCE * _compute_norms(tolerances @ constraints)
    return np.hstack([inverse[:, ~is_dependent], constraints])


def _whiten_blocks(fit: Gaussian, Y: Floats) -> Iterator[tuple[slice, Floats]]:
    """Yield each block's slice, and z = W' (y - mean) with one column per row y."""
    for rows, centered in _center_blocks(Y, fit.mean):
        yield rows, fit._whitener.T @ centered


def _find_violations(z: Floats, rank: int) -> Mask:
    """Return the mask, (constraints, rows), of the constraints that each row violates.

    The tolerance grows with the row's distance, as the error of a fitted slope does.
    """
    tolerances = abs(z[:rank]).max(axis=0, initial=1)
    is_satisfied: Mask = abs(z[rank:]) <= tolerances
    return ~is_satisfied


def _score_whitened(fit: Gaussian, z: Floats) -> Floats:
    """Return |z|^2 for each whitened row, or inf if it violates a constraint."""
    d: Floats = np.fmin(_sum_squares(z[: fit.rank]), np.inf)  # NaN becomes inf
    if fit._is_singular:
        d[_find_violations(z, fit.rank).any(axis=0)] = np.inf
    return d


def _compute_scores(fit: Gaussian, Y: Floats) -> Floats:
    """Return Normal.score(Y) at any rank and scale. A non-finite row scores inf."""
    n, _ = Y.shape
    d = np.empty(n)
    with np.errstate(all="ignore"):
        for rows, z in _whiten_blocks(fit, Y):
            d[rows] = _score_whitened(fit, z)
    return d


def _compute_column_units(X: Floats) -> Floats:
    """Return the median magnitude of each column, or 1 if that is 0."""
    median, largest = np.quantile(abs(X), [0.5, 1], axis=0, method="lower")
    units: Floats = np.where(median, median, 1)
    return units.clip(min=largest * TINY)  # so that X / units cannot overflow


def _compute_rank_lower_bound(X: Floats) -> int:
    """Return a lower bound on the affine rank of X that distant rows cannot reduce.

    Distant rows can absorb the variation of the others in rounding, so that the MLE
    loses rank. But the affine rank is one less than the rank of the rows (1, x), and
    normalizing those preserves it and leaves no row distant. X is in its column units.
    """
    rows = _normalize_rows(_prepend_ones(X))
    return int(np.linalg.matrix_rank(rows, tol=_MIN_SINGULAR_VALUE)) - 1


def _estimate_data_rank(fit: Gaussian, X: Floats) -> int:
    """Return the affine rank of X, which can exceed the rank of its MLE `fit`."""
    if fit._is_singular:
        sample = _subsample_rows(X, 4 * fit.mean.size + 200)  # spans most tables
        scaled = sample / _compute_column_units(sample)
        return max(fit.rank, _compute_rank_lower_bound(scaled))
    return fit.rank


def _check_rank_preserved(fit_rank: int, data_rank: int) -> None:
    """Raise ValueError if rounding has made fit_rank less than data_rank."""
    if fit_rank < data_rank:
        raise ValueError(
            f"the fitted rows have rank {data_rank}, but their covariance has rank "
            f"{fit_rank} in float64: extreme rows or large offsets leave the other "
            "variation lost in rounding. Remove them, or exclude the rows by an MCD "
            "with a smaller h"
        )


# --------------------------------------------------------------------------------------
# 9. The fitted model
#
# A fit converts scores to p-values and flags. The null distribution is one of section
# 2's, chosen by how the fit was made and by whether the row was fitted. If the fit has
# a scaled chi-square (section 14), the p-value is the larger of the two.
# --------------------------------------------------------------------------------------

type _ScaledChiSquare = tuple[float, float]  # (g, k), for d ~ g chi-square(k)
type _Ranks = int | Indices  # one rank for all the rows, or one for each


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian:
    """A fitted Gaussian. It is immutable, and it pickles under this module's name.

    mean     the mean, (p,)
    factor   the upper triangular (p, p) matrix with cov = factor' factor. Row j is zero
             if column j is linearly dependent on the preceding columns.
    n        the number of rows, complete or not, from which mean and cov were
             estimated. It excludes any row that has no observed value.
    columns  the column names, or None
    method   "mle" or "mcd", whose null distributions are F and Beta; or "textbook" or
             "raw", whose null distribution is chi-square
    tail     None, or (g, k) if the fitted rows were not Gaussian. A flagged row must
             then also be significant under the scaled chi-square d ~ g chi-square(k).
    observed_fraction
             each column's fraction of training values that were not missing, (p,), or
             just 1.0 for a complete table. Section 11 derives an effective n from it.

    The methods take a table `Y` and return one result per row. For a fit of several
    columns, a 1-D `Y` is one row, and its result has no row axis. A row with missing
    values is scored on its observed values; with none, it scores NaN and is not
    flagged. A row with an infinite value scores inf. The methods raise ValueError if
    `Y` is not a numeric table with the fit's columns.

    Labels are matched to `columns`, and extra columns are ignored. But the default
    labels 0, 1, 2... are positions, so more of those are an error, as a wider array is.
    No fit uses a column in which pandas saved its index: "Unnamed: 0" or "" from a CSV
    file, "__index_level_0__", or a pyarrow table's stored index. A fit also leaves out
    a named column with no observed value. All others are fitted, even an identifier.

    The null distributions are exact for an MLE of independent Gaussian rows, and
    approximate for an MCD or an incomplete table. So alpha is the true false-alarm rate
    only for Gaussian rows. The scaled chi-square's tail is too light for an alpha far
    below 0.01: to flag a fixed fraction of a skewed table, take the highest scores.
    """

    mean: Floats
    factor: Floats
    n: int
    columns: Names
    method: str
    tail: _ScaledChiSquare | None = field(default=None, kw_only=True)
    observed_fraction: Floats | float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                object.__setattr__(self, name, _copy_read_only(value))

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return functools.partial(type(self), **values), ()

    def __repr__(self) -> str:
        null = _select_null_distribution(self, in_sample=False).name
        if self.tail:
            g, k = self.tail
            null = f"{g:.3g}*chi2({k:.3g})"
        columns = f", columns=[{_format_list(self.columns)}]" if self.columns else ""
        shape = f"{self._row_summary}, p={self.mean.size}, rank={self.rank}"
        return f"<{type(self).__name__} {self.method}: {shape}, null={null}{columns}>"

    @property
    def _row_summary(self) -> str:
        """The row count, as the repr shows it."""
        return f"n={self.n}"

    @functools.cached_property
    def cov(self) -> Floats:
        """The covariance matrix, (p, p). An entry that overflows is inf."""
        with np.errstate(all="ignore"):
            return _copy_read_only(np.fmin(self.factor.T @ self.factor, np.inf))

    @functools.cached_property
    def rank(self) -> int:
        """The rank of `cov`, which is the score's degrees of freedom."""
        return int(np.count_nonzero(self.factor.diagonal()))

    @property
    def _is_dependent(self) -> Mask:
        """The mask of the columns that are linearly dependent on the preceding ones."""
        is_dependent: Mask = self.factor.diagonal() == 0
        return is_dependent

    @functools.cached_property
    def _sd(self) -> Floats:
        """The standard deviation of each column. It is at least TINY."""
        return _compute_norms(self.factor)

    @property
    def _is_singular(self) -> bool:
        """Whether any column is dependent."""
        return self.rank < self.mean.size

    @property
    def _independent_factor(self) -> Floats:
        """The nonzero rows of the factor, which map whitened rows back."""
        return self.factor[~self._is_dependent]

    @functools.cached_property
    def _whitener(self) -> Floats:
        """The matrix W of section 8, cached."""
        return _compute_whitener(self)

    @functools.cached_property
    def _sparse_whitener(self) -> Floats:
        """W, with 0 for each constraint coefficient that is only rounding error."""
        is_significant = abs(self._constraints) * self._sd > _MIN_CONSTRAINT_SENSITIVITY
        constraints = self._constraints * (is_significant | self._is_dependent)
        return np.vstack([self._whitening_rows, constraints]).T

    @functools.cached_property
    def _column_directions(self) -> Floats:
        """Row j is the unit direction in which column j moves a whitened row."""
        return _normalize_rows(self._sparse_whitener)

    @functools.cached_property
    def _correlation(self) -> Floats:
        """The correlation matrix, (p, p)."""
        root = self.factor / self._sd
        correlation: Floats = root.T @ root
        return correlation

    @functools.cached_property
    def _inverse_whitener(self) -> Floats:
        """W^-1. A constraint's residual maps back to its dependent column alone."""
        rows = self._constraints * self._is_dependent
        np.divide(1, rows, out=rows, where=rows != 0)
        return np.vstack([self._independent_factor, rows])

    @functools.cached_property
    def _contribution_matrix(self) -> Floats:
        """The matrix of section 17, cached."""
        return _compute_contribution_matrix(self)

    @property
    def _whitening_rows(self) -> Floats:
        """The first `rank` rows of W', which give the score."""
        return self._whitener.T[: self.rank]

    @property
    def _constraints(self) -> Floats:
        """The other rows of W': one constraint for each dependent column."""
        return self._whitener.T[self.rank :]

    def score(self, Y: Data) -> Floats:
        """Return the squared Mahalanobis distance of each row y of `Y`.

        That is (y - mean)' cov^-1 (y - mean). It is inf for a row that violates a
        constraint of a singular fit, and NaN for a row with no observed value.
        """
        table = _read_table(Y, self.columns, self.mean.size)
        d, _ = _compute_marginal_scores(self, table.values)
        return table.match_shape(d)

    def pvalue(self, Y: Data, *, in_sample: bool = False) -> Floats:
        """Return the null probability of a score as high as that of each row of `Y`.

        `in_sample=True` states that `Y` is the entire table that was fitted. Raise
        ValueError if its row count shows that it is not, if the fit is an MLE of fewer
        than rank + 2 rows, or if it is a default MCD from `from_dict`. A textbook fit
        from `from_dict`, and a raw fit, ignore `in_sample`.
        """
        table = _read_table(Y, self.columns, self.mean.size)
        d, ranks = _compute_marginal_scores(self, table.values)
        # A single rank means that every value is observed.
        is_observed = isinstance(ranks, int) or ~np.isnan(table.values)
        pvalues = _compute_pvalues(self, d, ranks, is_observed, in_sample=False)
        if in_sample:
            if_fitted = _compute_pvalues(self, d, ranks, is_observed, in_sample=True)
            pvalues = np.where(_find_fitted_rows(self, table), if_fitted, pvalues)
        return table.match_shape(pvalues)

    def threshold(self, alpha: float = 0.01, *, in_sample: bool = False) -> float:
        """Return the score that a complete row exceeds with null probability `alpha`.

        That is for a new row. With `in_sample=True` it is for one of the n fitted rows,
        which in an MCD are the `inliers`: the rows that it excluded count as new.

        Raise ValueError unless 0 < alpha < 1, or if `in_sample` is True for an MLE of
        fewer than rank + 2 rows.
        """
        alpha = _validate_alpha(alpha)
        if self.rank == 0:
            return 0.0
        null = _select_null_distribution(self, in_sample)
        n = float(_select_row_count(self, null, is_observed=True))
        cutoff = null.threshold(n, self.rank, alpha)
        if self.tail:
            g, k = self.tail
            cutoff = max(cutoff, g * float(special.chdtri(k, alpha)))
        return cutoff

    def flag(self, Y: Data, alpha: float = 0.01, *, in_sample: bool = False) -> Mask:
        """Return the mask of the rows of `Y` whose p-value is below `alpha`.

        `in_sample` is as for `pvalue`. Raise ValueError unless 0 < alpha < 1.
        """
        table = _read_table(Y, self.columns, self.mean.size)
        cutoffs: Floats | float = self.threshold(alpha)
        if not _has_finite_sum(table.values):  # each row has its own threshold
            pvalues = self.pvalue(table.values, in_sample=in_sample)
            return table.match_shape(pvalues < alpha)
        if in_sample:
            if_fitted = self.threshold(alpha, in_sample=True)
            cutoffs = np.where(_find_fitted_rows(self, table), if_fitted, cutoffs)
        return table.match_shape(_compute_scores(self, table.values) > cutoffs)

    def explain(self, Y: Data) -> Floats:
        """Return each column's contribution to the score of each row of `Y`, (rows, p).

        With P = cov^-1, the contribution of column j is (P (y - mean))_j^2 / P_jj. That
        is the reduction in the score if column j is omitted, unless the column is in an
        exact constraint. A missing value contributes 0.

        In a singular fit P is the pseudo-inverse in standardized units. Omitting one
        column of a constraint would reduce nothing, since the others determine it. Its
        contribution is the reduction from changing it, together with the least change
        in the others that preserves the constraints. A row that violates a constraint
        has inf in the columns that best account for the violation, and 0 elsewhere.
        """
        table = _read_table(Y, self.columns, self.mean.size)
        with np.errstate(all="ignore"):
            contributions = _compute_marginal_contributions(self, table.values)
        return table.match_shape(contributions)

    def impute(self, Y: Data) -> Floats:
        """Return `Y` with each missing value replaced by its conditional mean.

        That is its expectation given the row's observed values, which are unchanged. It
        is not finite if one of those is not. To see what a suspect value should have
        been, replace it by NaN. The result is a new array, whose columns are the fit's.
        """
        table = _read_table(Y, self.columns, self.mean.size)
        imputed, _ = _impute_rows(self, table.values)
        return table.match_shape(imputed)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that scoring new rows needs, as strict JSON values.

        The keys are "format", which is 3, and the fields of `Gaussian`. `from_dict`
        reads them back.
        """
        return {
            "format": 3,
            "method": self.method,
            "n": self.n,
            "mean": self.mean.tolist(),
            "factor": self.factor.tolist(),
            "columns": self.columns and list(self.columns),
            "tail": self.tail and list(self.tail),
            "observed_fraction": np.asarray(self.observed_fraction).tolist(),
        }


@dataclass(frozen=True, eq=False, repr=False)
class MCD(Gaussian):
    """The result of `fit_mcd`: the MLE of the inliers, times a consistency factor.

    raw      the MLE of the h rows that the search chose, times its consistency factor
    support  the sorted indices of those h rows
    inliers  the mask, over the table, of the n rows that give mean and cov

    The default fit adds up to twice its variance to a column that is mostly one value,
    so that a 1 in a binary column is not flagged if 3% of the rows have it. Correlated
    columns are inflated with it, so k copies of one such column each get up to 1 + 2 k
    times their variance. See section 12.

    With `in_sample=True`, inliers are tested as fitted rows and the others as new rows,
    as Cerioli (2010) does after one reweighting step.
    """

    raw: Gaussian
    support: Indices
    inliers: Mask

    @property
    def _row_summary(self) -> str:
        return f"n={self.n} inliers of {self.inliers.size} rows"


def _copy_read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return a copy of the array that cannot be written to."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


class _NullDistribution(NamedTuple):
    """A distribution of section 2, as its upper quantile and its survival function."""

    name: str
    threshold: Callable[[float, int, float], float]  # of n, p and alpha
    pvalue: Callable[[Floats | float, _Ranks, Floats], ArrayLike]  # of n, p and d


_CHI2 = _NullDistribution(
    "chi-square",
    lambda n, p, alpha: chi2_threshold(p, alpha),
    lambda n, p, d: special.chdtrc(p, d),
)
_F = _NullDistribution(
    "F/Beta",
    f_threshold,
    lambda n, p, d: special.betainc((n - p) / 2, p / 2, (n + 1) / (n + 1 + d)),
)
_BETA = _NullDistribution(
    "F/Beta",
    beta_threshold,
    lambda n, p, d: special.betainc((n - p - 1) / 2, p / 2, (1 - d / (n - 1)).clip(0)),
)


def _select_null_distribution(fit: Gaussian, in_sample: bool) -> _NullDistribution:
    """Return the null distribution for new rows, or for fitted rows if in_sample."""
    if fit.method in ("textbook", "raw"):
        return _CHI2
    if not in_sample:
        return _F
    if fit.n > (fit.rank or 1) + 1:
        return _BETA
    # Any rank + 1 rows have equal scores under their own fit, so Beta is degenerate.
    if fit.method != "mcd":
        raise ValueError(
            f"in_sample=True needs at least {(fit.rank or 1) + 2} fitted rows at rank "
            f"{fit.rank}, got n={fit.n}: fewer rows all have the same score"
        )
    return _F


def _select_row_count(
    fit: Gaussian, null: _NullDistribution, is_observed: Mask | bool
) -> Floats | float:
    """Return the n of a null distribution: for F, each row's effective count."""
    n = min(fit.n, ASYMPTOTIC_ROW_COUNT)
    if null is not _F or not isinstance(fit.observed_fraction, np.ndarray):
        return n
    least_fractions = np.where(is_observed, fit.observed_fraction, 1).min(axis=-1)
    effective_count = _count_effective_rows(n, fit.observed_fraction)
    counts: Floats = np.minimum(n * least_fractions, effective_count)
    return np.maximum(counts, fit.rank + 1)


def _compute_pvalues(
    fit: Gaussian, d: Floats, ranks: _Ranks, is_observed: Mask | bool, in_sample: bool
) -> Floats:
    """Return P(score >= d): the larger of the Gaussian and scaled chi-square values."""
    ranks = np.maximum(ranks, 1)  # at rank 0, d is 0 or inf, so any distribution works
    null = _select_null_distribution(fit, in_sample)
    n = _select_row_count(fit, null, is_observed)
    pvalues = np.asarray(null.pvalue(n, ranks, d))
    if fit.tail:
        g, k = fit.tail
        scaled = special.chdtrc(k * ranks / fit.rank, d.clip(max=MAX_MAGNITUDE) / g)
        pvalues = np.maximum(pvalues, scaled)
    return pvalues


def _find_fitted_rows(fit: Gaussian, table: _Table) -> Mask:
    """Return the mask of the rows of the training table that give mean and cov."""
    n, _ = table.values.shape
    if isinstance(fit, MCD):
        is_fitted = fit.inliers
        expected_count = is_fitted.size
        is_entire_table = n == expected_count
    elif fit.method == "mcd":
        raise ValueError(
            "in_sample must be False for an MCD from from_dict, which has no inliers, "
            "got True"
        )
    else:
        expected_count = fit.n
        # The fit used either the complete rows, or all that have an observed value.
        combine = np.all if np.min(fit.observed_fraction) == 1 else np.any
        is_fitted = combine(np.isfinite(table.values), axis=1) | (n == expected_count)
        is_entire_table = fit.method != "mle" or is_fitted.sum() == expected_count
    if not is_entire_table:
        raise ValueError(
            f"in_sample=True needs the {expected_count} rows that were fitted, got {n}"
        )
    return is_fitted


# --------------------------------------------------------------------------------------
# 10. Missing values
#
# The observed values of a row follow the marginal Gaussian of their columns. So the row
# is scored under that marginal, and tested with its rank in place of p. The marginal
# score is the minimum of the score over the missing values, and the minimizer is their
# conditional mean. Scoring, explaining, imputing and both fits all use that mean.
#
# After whitening, z = W' (y - mean), this is least squares. Changing value j moves z
# along row j of W. Let the rows of Q be an orthonormal basis for the missing columns'
# rows of W, and let Q1 be its first `rank` columns. Then, in whitened coordinates,
#
#     the conditional mean is         z - Q' Q z
#     the conditional covariance is   Q1' Q1
#     the marginal's rank is          rank - trace(Q1' Q1)
#
# A constraint needs no separate treatment. Its residual is one more coordinate of z,
# with so large a weight that it is set to 0 if any missing value can do so.
# Gram-Schmidt finds Q without squaring those weights, which the normal equations would.
# --------------------------------------------------------------------------------------

_MIN_CONSTRAINT_SENSITIVITY = 0.01  # per sd; a smaller coefficient is rounding error
_MIN_BATCH_ROWS = 32  # with fewer, the time of the Python loop dominates
_MAX_PROJECTED_FRACTION = 0.2  # with more values missing, solving with C_oo is faster


def _condition_on_observed(fit: Gaussian, Y: Floats) -> tuple[Floats, Floats]:
    """Return k rows imputed by their conditional means, and each Q1, (k, m, rank).

    Every row of Y lacks the same number m of values.
    """
    is_missing = np.isnan(Y)
    Q = fit._column_directions[_list_columns(is_missing)]
    for i, q in enumerate(np.unstack(Q, axis=1)):
        for _ in range(2):  # reorthogonalization corrects the first pass's rounding
            q -= _project_vectors(q, Q[:, :i])
        q /= np.linalg.norm(q, axis=1, keepdims=True)
    imputed = np.where(is_missing, fit.mean, Y)
    for _ in range(2):  # and so does iterative refinement
        z = (imputed - fit.mean) @ fit._sparse_whitener
        corrections = _project_vectors(z, Q) @ fit._inverse_whitener
        np.subtract(imputed, corrections, out=imputed, where=is_missing)
    return imputed, Q[..., : fit.rank]


def _project_vectors(vectors: Floats, bases: Floats) -> Floats:
    """Return Q' Q v for each vector v and its orthonormal basis Q."""
    projections: Floats = np.vecmat(np.matvec(bases, vectors), bases)
    return projections


def _regress_on_observed(fit: Gaussian, Y: Floats) -> Floats:
    """Return Y imputed by the conditional means y_m = C_mo (C_oo)^-1 y_o.

    Here y is standardized, C is the correlation matrix, and o and m are the observed
    and the missing columns. It is faster if m is large, but C must be well conditioned.
    """
    is_observed = ~np.isnan(Y)
    C = fit._correlation
    o = _list_columns(is_observed)
    y_o = np.take_along_axis((Y - fit.mean) / fit._sd, o, axis=1)
    C_oo = C[o[:, :, None], o[:, None]]
    weights = np.zeros(Y.shape)
    weights[is_observed] = np.linalg.solve(C_oo, y_o[..., None]).ravel()
    return np.where(is_observed, Y, fit.mean + fit._sd * (weights @ C))


def _list_columns(mask: Mask) -> Indices:
    """Return the indices of each row's true entries. All rows have equally many."""
    _, columns = np.nonzero(mask)
    return columns.reshape(len(mask), -1)


def _group_by_missing_count(Y: Floats) -> Iterator[tuple[Indices, int]]:
    """Yield the indices of rows that lack equally many values, and that count > 0."""
    _, p = Y.shape
    counts = np.isnan(Y).sum(axis=1)
    for count in np.unique(counts[counts > 0]).tolist():
        rows = np.flatnonzero(counts == count)
        for block in _split_into_blocks(rows.size, count * p, _MIN_BATCH_ROWS):
            yield rows[block], count


def _find_collinear_columns(fit: Gaussian) -> Mask:
    """Return the mask of the columns in an exact or a nearly exact constraint."""
    sensitivities = _compute_norms(fit._sparse_whitener.T) * fit._sd
    is_collinear: Mask = (sensitivities > _MAX_CONDITION_NUMBER) | fit._is_dependent
    return is_collinear


def _impute_rows(fit: Gaussian, Y: Floats) -> tuple[Floats, Indices]:
    """Return Y with conditional means where missing, and each row's marginal rank."""
    n, p = Y.shape
    imputed = Y.copy()
    ranks = np.full(n, fit.rank)
    with np.errstate(all="ignore"):
        is_regular = not _find_collinear_columns(fit).any()
        for rows, count in _group_by_missing_count(Y):
            if is_regular and count > _MAX_PROJECTED_FRACTION * p:
                imputed[rows] = _regress_on_observed(fit, Y[rows])
                ranks[rows] = p - count
            else:
                imputed[rows], Q1 = _condition_on_observed(fit, Y[rows])
                ranks[rows] = fit.rank - np.einsum("kij,kij->k", Q1, Q1).round()
    return imputed, ranks


def _compute_marginal_scores(fit: Gaussian, Y: Floats) -> tuple[Floats, _Ranks]:
    """Return each row's score on its observed columns, and those columns' rank."""
    if _has_finite_sum(Y):
        return _compute_scores(fit, Y), fit.rank
    imputed, ranks = _impute_rows(fit, Y)
    d = _compute_scores(fit, imputed)
    d[np.isnan(Y).all(axis=1)] = np.nan
    return d, ranks


# --------------------------------------------------------------------------------------
# 11. The MLE
#
# With missing values the MLE has no closed form. The EM algorithm (Dempster, Laird and
# Rubin 1977) finds it, assuming that they are missing at random: whether a value is
# missing may depend on the row's observed values, but not on the value itself. Each
# iteration imputes the conditional means, and refits with the mean conditional
# covariance added. That never decreases the likelihood of the observed values.
#
# An incomplete table gives a less precise fit than its row count n suggests. If a
# fraction f of its values is observed, the F distribution for new rows uses the
# effective row count n f^3. If a new row has a value in a column that was observed in
# fewer training rows than that, it uses that column's count. These formulas are ours,
# and were calibrated by simulation.
# --------------------------------------------------------------------------------------

_MIN_ROWS_PER_COLUMN = 4  # with fewer, EM can converge to a spurious constraint
_MIN_INITIAL_ROWS_PER_COLUMN = 2  # fewer complete rows give a poor initial fit
_EM_TOLERANCE = 1e-8  # on the whitened change of the mean and the factor
_MAX_EM_ITERATIONS = 500  # reached only if some parameter is barely identified


def fit_mle(X: Data) -> Gaussian:
    """Return the maximum-likelihood Gaussian: the mean, and the covariance over n.

    `X` is a table without outliers, and a 1-D array is one column. A linear constraint
    on all rows, such as a constant column, lowers the rank. A column whose sd is below
    1e-14 of its mean counts as constant. A table of complete float64 rows is read in
    blocks, so it can be memory-mapped.

    Every observed value is used, by the EM algorithm, which assumes that values are
    missing at random. It stops after 500 iterations at most. `n` counts the rows that
    have an observed value. A named column that has none is left out of `columns`.

    Raise ValueError if `X` is not numeric, holds an infinite value, or has too few
    observed values for its width; or if extreme rows leave the variation of the others
    lost in rounding. There are enough observed values if each column has 2 p of them,
    and n f^3 >= 4 p, where f is the fraction observed. There are also enough if at most
    (n - p) / 2 rows are incomplete.
    """
    return _fit_mle_table(_drop_empty_columns(_read_table(X)), [])


def _fit_mle_table(table: _Table, fits: list[Gaussian]) -> Gaussian:
    """Return the MLE from a table, and from further rows that the fits summarize."""
    X = table.values
    if not _has_finite_sum(X):
        for i, j in np.argwhere(np.isinf(X)):  # raise for the first one
            raise ValueError(
                f"X must be finite or NaN for an MLE, but row {i}, column "
                f"{_format_column(table.columns, j)} holds {X[i, j]}"
            )
    is_complete, is_incomplete = _find_usable_rows(table, 1, sum(fit.n for fit in fits))
    with np.errstate(all="ignore"):
        if is_complete.any():
            fits = [*fits, _compute_checked_mle(_apply_mask(X, is_complete))]
        incomplete = X[is_incomplete]
        fit = _run_em(fits, incomplete) if incomplete.size else _pool_fits(fits)
    for part in fits:
        _check_rank_preserved(fit.rank, part.rank)
    return replace(fit, columns=table.columns)


def _compute_checked_mle(X: Floats, added_root: Floats | None = None) -> Gaussian:
    """Return the result of _compute_mle, or raise if float64 cannot represent it."""
    fit = _compute_mle(X, added_root)
    _check_rank_preserved(fit.rank, _estimate_data_rank(fit, X))
    return fit


def _find_usable_rows(
    table: _Table, min_residual_df: int, fitted_count: int = 0
) -> tuple[Mask, Mask]:
    """Return the masks of the complete and of the incomplete rows that a fit can use.

    Neither includes a row with an inf or with no observed value. Raise ValueError if
    they, and fitted_count more complete rows, have too few observed values.
    """
    X = table.values
    row_count, p = X.shape
    is_complete = np.ones(row_count, dtype=bool)
    is_incomplete = ~is_complete
    if not _has_finite_sum(X):
        is_finite = np.isfinite(X)
        is_complete = is_finite.all(axis=1)
        is_incomplete = is_finite.any(axis=1) & ~(is_complete | np.isinf(X).any(axis=1))
    k = np.count_nonzero(is_incomplete)
    complete_count = np.count_nonzero(is_complete) + fitted_count
    n = int(complete_count + k)
    _check_shape(n, p, min_residual_df)
    if complete_count - p < max(min_residual_df, k):
        counts = complete_count + np.isfinite(X[is_incomplete]).sum(axis=0)
        effective_count = _count_effective_rows(n, counts / n)
        if min(effective_count, 2 * counts.min()) < _MIN_ROWS_PER_COLUMN * p:
            raise ValueError(
                f"X has too few observed values for {p} columns: {counts.sum()} in {n} "
                f"rows, of which {complete_count} are complete. The effective row "
                f"count must be at least {_MIN_ROWS_PER_COLUMN * p}, got "
                f"{effective_count:.1f}, and each column's count at least half of "
                f"that, got {counts.min()}. Drop the incomplete rows, or the columns "
                "with most missing values: "
                + _format_list(
                    [
                        f"{_format_column(table.columns, j)} ({n - counts[j]})"
                        for j in np.argsort(counts, kind="stable")
                        if counts[j] < n
                    ]
                )
            )
    return is_complete, is_incomplete


def _count_effective_rows(n: int, observed_fractions: Floats) -> float:
    """Return n f^3, the count of complete rows that give about as precise a fit."""
    return n * float(observed_fractions.mean()) ** 3


def _pool_fits(fits: list[Gaussian]) -> Gaussian:
    """Return the MLE of all the rows that the fits summarize, by merge's formula."""
    first, *others = fits
    if not others:
        return first
    n = sum(fit.n for fit in fits)
    w = np.array([fit.n / n for fit in fits])
    mean = first.mean + w @ [fit.mean - first.mean for fit in fits]
    roots = [
        np.vstack([fit.factor, fit.mean - mean]) * (fit.n / n) ** 0.5 for fit in fits
    ]
    observed_fraction = sum(fit.n * fit.observed_fraction for fit in fits) / n
    pooled = _compute_mle(mean[None], np.vstack(roots))
    return replace(pooled, n=n, observed_fraction=observed_fraction)


def _run_em(fits: list[Gaussian], Y: Floats) -> Gaussian:
    """Return the MLE from the incomplete rows Y and the rows that fits summarize."""
    n, p = Y.shape
    observed_fraction = np.isfinite(Y).mean(axis=0)
    # Enough complete rows reveal the constraints, which EM approaches only linearly.
    if sum(fit.n for fit in fits) > _MIN_INITIAL_ROWS_PER_COLUMN * p:
        fit = _pool_fits(fits)
    else:
        X = np.vstack([Y, *(fit.mean for fit in fits)])
        fit = _compute_mle(np.where(np.isnan(X), np.nanmean(X, axis=0), X))
    imputed = Y.copy()
    batches = list(_group_by_missing_count(Y))
    for _ in range(_MAX_EM_ITERATIONS):
        whitened_cov = _CHOLESKY_LOADING * np.eye(fit.rank)  # the E-step
        for rows, _ in batches:
            imputed[rows], Q1 = _condition_on_observed(fit, Y[rows])
            whitened_cov += np.tensordot(Q1, Q1, axes=((0, 1), (0, 1))) / n
        root = np.linalg.cholesky(whitened_cov).T @ fit._independent_factor

        previous = fit  # the M-step
        part = _compute_checked_mle(imputed, root)
        fit = _pool_fits([*fits, replace(part, observed_fraction=observed_fraction)])
        changes = np.vstack([fit.mean - previous.mean, fit.factor - previous.factor])
        if np.linalg.norm(changes @ previous._whitening_rows.T) < _EM_TOLERANCE:
            break
    return fit


# --------------------------------------------------------------------------------------
# 12. Regularization for ties
#
# A value that many rows hold is a category, and one that few hold is an outlier. But
# the determinant rewards a subset for staying on tied values. So the search and the
# reweighting use S + D in place of a subset's covariance S. The C-step theorem holds
# for det(S + D) too (Boudt and others 2020). The formulas for D are ours. In column j,
# let t be the probability that two rows are tied, and m a robust scale. The column's
# regularization sd is
#
#     f_j = t (1 + 4.5 t) m
#
# So f_j is 0 without ties, and of the order of the quantization step for rounded
# values. The term 4.5 t lets a subset include the non-modal values of a column that is
# mostly one value, at little cost. There are three further terms:
#
#   - If a fraction s of the rows duplicate one row, f_j is at least s (1 + 4.5 s)
#     times the column's median absolute deviation (MAD). The duplicates can hide a
#     column's own mode, so f_j is also at least that of the other rows, up to 5.5 m.
#   - A mode at the edge of the other values, such as the 0 of a log-transformed amount,
#     must not separate from them. So f_j is at least 9 times the mode's distance from
#     the center, times the square of its frequency, not counting two of its rows, nor
#     most duplicates.
#   - A column that was rounded to float32 adds its unit in the last place.
#
# D is the covariance of independent noise of sd f_j in each column. A sum column takes
# the noise of its summands, so that the constraint is preserved. It has noise of its
# own, of sd 2 f_j, only if it was rounded separately. A binary column is a covariate:
# its noise shifts the other columns by their regression slopes, so that a group with a
# different mean stays on one regression plane with the rest. Doing that for every tied
# column would mask a distant cluster.
#
# One or two rows are never a category. A column with no more non-modal values than that
# is treated as constant: it has no scale and no noise, and those rows score inf.
#
# The final fit does not include D. It inflates a column's sd towards the minimum
#
#     m min(t / 2, sqrt(1.5 (1 - t)))
#
# which triples the variance of a rare binary column. That puts the boundary between a
# category and an outlier at 2 or 3% of the rows.
# --------------------------------------------------------------------------------------

_TIE_COEFFICIENT = 4.5  # less swamps a mostly constant column; more masks its outliers
_REGULARIZATION_SAMPLE_SIZE = 2000  # enough rows to estimate scales and constraints
# 2^24: float32 represents integers exactly up to here.
_FLOAT32_MAX_INTEGER = 16_777_216
_FLOAT32_EPSILON = 1.2e-7  # its unit in the last place, relative to the value
_MAX_MODE_DISTANCE = 3.5  # in shorth widths; a more distant common value is a sentinel
_MODE_COEFFICIENT = 9  # less flags a mode held by a third of the rows; more masks
# A smaller fraction of the non-modal values cannot set a scale.
_SPACING_QUANTILE = 0.02
_MAX_RESIDUAL_RATIO = 0.01  # a smaller residual sd, over the sd, marks a rounded sum
_MAX_VARIANCE_INFLATION = 3  # less flags categories; more masks outliers
_MIN_CATEGORY_FRACTION = 0.02  # a value that fewer rows hold is not a category
_MAX_RARE_COUNT = 2  # this many rows are never a category, even in a small table


class _Regularization(NamedTuple):
    """The regularization for the ties in a table."""

    sd: Floats  # f_j, for each column
    root: Floats  # D = root' root
    duplicate_fraction: float  # s, the fraction of rows equal to the column modes
    min_sd: Floats  # of each column, in the final fit


def _estimate_regularization(
    X: Floats, sample: Floats, subset_fraction: float
) -> _Regularization:
    """Return the regularization of X, from a sample. subset_fraction is h / n."""
    sd, t, m, is_duplicate = _estimate_noise_sd(X, sample)
    s = is_duplicate.mean()
    others = sample[~is_duplicate]
    if s > _MIN_CATEGORY_FRACTION and others.size:
        sd_of_others, *_ = _estimate_noise_sd(others, others)
        max_sd = _compute_relative_sd(1) * m  # most of the others may be outliers
        sd = np.maximum(sd, np.minimum(sd_of_others, max_sd))

    untied = 1 - t
    root = np.diag(sd)
    if sd.any():
        order = np.argsort(untied, kind="stable")  # so a sum comes after its summands
        units = _compute_column_units(sample)  # in other units a slope could overflow
        scaled = (sample / units)[:, order]
        slopes = _estimate_noise_slopes(scaled, subset_fraction, (sd / units)[order])
        inverse_order = np.argsort(order)
        root = root / units @ slopes[inverse_order][:, inverse_order] * units
    min_sd = m * np.minimum(t / 2, np.sqrt(1.5 * untied))
    return _Regularization(sd, root, s, min_sd)


def _estimate_noise_sd(
    X: Floats, sample: Floats
) -> tuple[Floats, Floats, Floats, Mask]:
    """Return each column's f_j, t and m, and the mask of rows equal to the modes."""
    n, p = sample.shape
    columns = np.sort(sample.T)
    statistics = np.zeros((5, p))  # which stay 0 for a column without ties
    t, m, mads, modes, mode_offsets = statistics  # views, which the loop fills
    for j in np.flatnonzero(~_mark_distinct_values(columns).all(axis=1)):
        statistics[:, j] = _measure_ties(columns[j])
        if not m[j]:  # it is constant in the sample, but may have a rare category
            statistics[:, j] = _measure_ties(np.sort(X[:, j]))

    is_modal = sample == modes
    is_duplicate = is_modal.all(axis=1)
    s = is_duplicate.mean()
    mode_counts = is_modal.sum(axis=0) - _MAX_RARE_COUNT  # so many can tie by chance
    mode_frequencies = mode_counts / n - _discount_duplicates(s, p)
    for_ties = _compute_relative_sd(t) * m
    for_duplicates = _compute_relative_sd(s) * mads
    for_modes = _MODE_COEFFICIENT * mode_frequencies**2 * mode_offsets
    sd = np.max([for_ties, for_duplicates, for_modes], axis=0)
    return sd + _estimate_float32_quantization(columns), t, m, is_duplicate


def _compute_relative_sd(t: Floats | float) -> Floats | float:
    """Return f_j / m for the tie probability t."""
    return t * (1 + _TIE_COEFFICIENT * t)


def _discount_duplicates(duplicate_fraction: float, p: int) -> float:
    """Return the duplicate fraction times 1 - 1/p: in one column they are only ties."""
    return duplicate_fraction - duplicate_fraction / p


def _mark_distinct_values(ordered: Floats) -> Mask:
    """Return the mask of the first occurrence of each value in each sorted row."""
    steps = np.diff(ordered, prepend=-np.inf)
    is_first: Mask = steps > _RELATIVE_TOLERANCE * abs(ordered)
    return is_first


def _measure_ties(ordered: Floats) -> tuple[Any, ...]:
    """Return a sorted column's t, m, MAD, mode, and the mode's distance from center.

    The mode is the most frequent value near the shorth (the shortest half) of the
    column. The "spacing" is the 2% quantile of the nonzero distances from the mode. The
    MAD is the median absolute deviation of the distinct values, which a repeated
    sentinel cannot inflate. Many distinct outliers can, so it is capped at 400 spacings
    and at 4 times the lower quartile of the distances. m is max(MAD, spacing).
    """
    n = ordered.size
    first_indices = np.flatnonzero(_mark_distinct_values(ordered))
    values = ordered[first_indices]
    counts = np.diff(first_indices, append=n)
    if n - counts.max() <= _MAX_RARE_COUNT:
        return 1, 0, 0, np.median(ordered), 0
    t = counts @ (counts - 1) / math.perm(n, 2)
    column = values.repeat(counts)  # now exactly equal where equal up to rounding
    center, width = _find_shortest_intervals(column, n // 2 + 1)
    offsets = abs(values - center)
    mode_index = np.argmax(counts * (offsets <= _MAX_MODE_DISTANCE * width))
    mode = values[mode_index]
    distances = abs(column[column != mode] - mode)
    levels = [_SPACING_QUANTILE, 0.25]
    spacing, quartile = np.quantile(distances, levels, method="lower")
    mad = np.median(abs(values - np.median(values)))
    mad = min(mad, 400 * spacing, 4 * quartile)
    return t, max(mad, spacing), mad, mode, offsets[mode_index]


def _estimate_noise_slopes(X: Floats, subset_fraction: float, sd: Floats) -> Floats:
    """Return the matrix whose row j is each column's shift per unit noise in column j.

    The shifts preserve the constraints, and the regressions on the binary columns.
    Without either, the matrix is the identity. They are those of the MLE after
    iterative trimming: first of the coordinatewise outliers, and then of the rows with
    an extreme residual on the preceding columns. The regularization sd keeps a column's
    categories from trimming.
    """
    _, is_retained = _screen_rows(X, subset_fraction, sd)
    while True:
        X = X[is_retained]
        fit = _compute_mle(X)
        residual_sd = fit.factor.diagonal()
        inverse = np.linalg.inv(fit.factor + np.diag(fit._is_dependent))
        residuals = (X - fit.mean) @ inverse
        min_widths = (sd + TINY) / residual_sd
        _, is_retained = _screen_rows(residuals, subset_fraction, min_widths)
        if is_retained.all():
            break
    is_determined = residual_sd < _MAX_RESIDUAL_RATIO * fit._sd
    free_rows = fit.factor * ~is_determined[:, None]
    slopes = np.linalg.solve(free_rows + np.diag(is_determined), free_rows)
    own_noise = np.where(is_determined, 2, 1)  # a sum has its summands' rounding too
    np.fill_diagonal(slopes, own_noise * ~fit._is_dependent)

    is_binary = np.all(np.equal(X, X.min(axis=0)) | np.equal(X, X.max(axis=0)), axis=0)
    is_covariate = is_binary & ~is_determined
    # Row j of the factor, over its pivot, is the later columns' slopes on column j.
    slopes[is_covariate] = (fit.factor.T / residual_sd).T[is_covariate]
    return slopes


def _inflate_variances(fit: Gaussian, regularization: _Regularization) -> Gaussian:
    """Return the fit with each column's sd inflated towards its minimum.

    The other columns shift with an inflated one by their regression slopes, so exact
    and nearly exact constraints are preserved. A constant column stays constant.
    """
    min_sd = regularization.min_sd
    if np.all(min_sd < fit._sd):
        return fit
    ratios = np.clip((min_sd / fit._sd) ** 2, 1, _MAX_VARIANCE_INFLATION)
    shifts = _normalize_rows(fit.factor.T) @ fit.factor  # row j: per sd of column j
    inflation = np.sqrt(ratios - 1)[:, None] * shifts
    root = np.vstack([fit.factor, inflation])
    return replace(fit, factor=_compute_mle(fit.mean[None], root).factor)


def _estimate_float32_quantization(columns: Floats) -> Floats:
    """Return the typical rounding step of each column rounded to float32, or else 0."""
    magnitude = np.median(abs(columns), axis=1)
    is_float32 = np.all(columns.astype(np.float32) == columns, axis=1)
    is_fractional = np.any(columns.round() != columns, axis=1)
    is_inexact = is_fractional | (magnitude > _FLOAT32_MAX_INTEGER)
    return np.where(is_float32 & is_inexact, magnitude * _FLOAT32_EPSILON, 0)


# --------------------------------------------------------------------------------------
# 13. The default subset search
#
# The objective is det(S + D), and the step is the paper's C-step. But most of the
# paper's steps are spent on starts that cannot win, and in many columns a random start
# is seldom free of outliers. The remedies are ours. All the candidates step together on
# one random subsample, and the worse ones are eliminated after every step. Projection
# pursuit supplies further starts. Only the best candidate is run to convergence.
#
# A subset is a mask over the rows. `subsets` and `factors` are stacks of k candidates.
# --------------------------------------------------------------------------------------

# Larger values of these give a slightly lower determinant, and take longer.
_SEARCH_SAMPLE_SIZE = 1000
_SEARCH_ROWS_PER_COLUMN = 20  # the subsample needs many more rows than columns
_ELIMINATION_STEPS = 6
_SURVIVAL_RATE = 0.55  # the fraction of the candidates retained after each step
_LARGE_SAMPLE_SIZE = 10_000  # enough rows for the screening and the null distribution
_REFINEMENT_STEPS = 4  # on a subsample of intermediate size
_START_COST_SCALE = 2000  # this many multiplications per fit add 1 to the divisor below

# Smaller values of these do the same.
_REFINEMENT_STRIDE = 16  # that subsample has at least about one row in this many
_START_DIVISOR = 4  # of `starts`, since projection pursuit does part of the work

# Larger values of these find more clusters in many columns, and take longer.
_DIRECTION_COUNT = 16  # the initial directions, plus one for each iteration
_PROJECTION_START_COUNT = 5
_MIN_PURSUIT_ITERATIONS = 4
_PURSUIT_ITERATION_RATE = 20  # times p^2 / n, since few rows per column mask a cluster
_MAX_PURSUIT_ITERATIONS = 50

# These are tuned for speed. The result is a fixed point of the C-step in any case.
_MIN_ACTIVE_SET_ROWS = 2000  # with fewer rows an active set saves no time
_ACTIVE_SET_DIVISOR = 16  # the active set has n / 16 rows on each side of rank h

_COMPARISON_DECIMALS = 9  # values are rounded to this, so rounding error breaks no tie
_NEWTON_DAMPING = 0.8  # at 1, the iteration for a direction is chaotic
_MIN_CLUSTER_SIZE = 10  # fewer rows may be a heavy tail, and cannot capture the search
_MIN_SEPARATION = 3  # in regularization sd; less separates adjacent tied values
_SCREENING_CUTOFF = 5  # less restarts on heavy tails; more admits outliers at large p
# A subset whose whitened scale is further from 1 loses precision.
_MAX_SCALE_RATIO = 300


class _WhitenedRows:
    """Whitened rows u = (1, z), the columns of U, on which many subsets step together.

    A subset's fit is the lower Cholesky factor L of mean(u u') + D, which has size
    q = p + 1. Then det(S + D) = prod(diag L)^2, and |L^-1 u|^2 is 1 + the score of z.
    `fixed_sums` is sum(u u') over further rows, which belong to every subset.
    """

    def __init__(self, U: Floats, D: Floats, fixed_sums: Floats | float = 0.0) -> None:
        self.U = U
        self.D = D
        self.fixed_sums = fixed_sums
        self.q, self.n = U.shape

    def select_rows(self, indices: Indices, fixed_sums: Floats | float = 0.0) -> Self:
        """Return the rows at these indices."""
        return type(self)(self.U.take(indices, axis=1), self.D, fixed_sums)

    def sum_products(self, subsets: Mask) -> Floats:
        """Return sum(u u') for each subset, (k, q, q)."""
        k, n = subsets.shape
        sums = np.full((k, self.q, self.q), self.fixed_sums)
        for rows in _split_into_blocks(n, k * self.q):
            u = self.U[:, rows]
            sums += (u * subsets[:, None, rows].astype(float)) @ u.T
        return sums

    def fit_subsets(self, subsets: Mask) -> Floats:
        """Return the factor L of each subset, (k, q, q)."""
        sums = self.sum_products(subsets)
        counts = sums[:, :1, :1]
        moments = sums / counts + self.D
        diagonals = np.einsum("kii->ki", moments)  # a view
        diagonals *= 1 + _CHOLESKY_LOADING
        return np.linalg.cholesky(moments)

    def compute_distances(self, factors: Floats) -> Floats:
        """Return 1 + the score, for each factor and row, (k, n)."""
        k, q, _ = factors.shape
        inverses = _invert_factors(factors)
        d = np.empty((k, self.n))
        for rows in _split_into_blocks(self.n, k * q):
            z = inverses @ self.U[:, rows]
            d[:, rows] = np.einsum("kij,kij->kj", z, z)
        return d


def _invert_factors(factors: Floats) -> Floats:
    """Return each L^-1, by inverting L': that needs no pivoting, which could fail."""
    return np.linalg.inv(factors.mT).mT


def _compute_half_log_dets(factors: Floats) -> Floats:
    """Return each log det L, which is half of log det(S + D)."""
    log_dets: Floats = np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    return log_dets


def _mark_smallest(d: Floats, h: int) -> Mask:
    """Return the mask of exactly the h smallest values along the last axis."""
    last = h - 1
    cutoffs = np.partition(d, last)[..., last, None]
    mask: Mask = d <= cutoffs
    if np.count_nonzero(mask) > h * cutoffs.size:  # some values are tied at the cutoff
        np.put_along_axis(mask, d.argpartition(last)[..., h:], False, axis=-1)
    return mask


def _argsort_distinct(values: Floats) -> Indices:
    """Return the indices of the distinct values, in ascending order of value."""
    _, order = np.unique(values.round(_COMPARISON_DECIMALS), return_index=True)
    return order


def _find_shortest_intervals(ordered: Floats, h: int) -> tuple[Floats, Floats]:
    """Return the center and width of each sorted row's shortest h-value interval."""
    upper_ends = ordered[..., h - 1 :]
    *_, count = upper_ends.shape
    widths = upper_ends - ordered[..., :count]
    shortest = widths.argmin(axis=-1, keepdims=True)
    width = widths.min(axis=-1, keepdims=True)
    return np.take_along_axis(upper_ends, shortest, axis=-1) - width / 2, width


def _find_support(
    X: Floats,
    h: int,
    subset_fraction: float,
    regularization: _Regularization,
    starts: int,
    rng: Generator,
) -> Mask:
    """Return the best h-subset found that contains no coordinatewise outlier.

    The search can miss the uncontaminated subsets, and at large p the determinant can
    even prefer a few distant rows. It is then repeated without them. The first search
    uses all the rows, because it is affine equivariant and the screening is not.
    """
    is_central, is_retained = _screen_rows(X, subset_fraction, regularization.sd)
    initial_rows = X[_subsample_rows(np.flatnonzero(is_central), _LARGE_SAMPLE_SIZE)]
    root = regularization.root
    support = _search_whitened(X, h, initial_rows, root, starts, rng)
    if is_retained[support].all():
        return support
    support = _search_whitened(X[is_retained], h, initial_rows, root, starts, rng)
    return _expand_mask(is_retained, support)


def _search_whitened(
    X: Floats, h: int, initial_rows: Floats, root: Floats, starts: int, rng: Generator
) -> Mask:
    """Return the best h-subset found, after whitening X by the fit of initial_rows.

    The search is accurate only for subsets that are well conditioned after whitening.
    So if the best one is not, X is whitened by it and searched again. After an exact
    fit, that drops the null directions and the rows off the hyperplane. D = root' root.
    """
    _, p = X.shape
    retry_count = p + 1  # each search but the last can remove a dimension
    while True:
        is_usable, rows = _whiten_rows(X, _compute_mle(initial_rows, root), root)
        size = min(h, rows.n)
        if rows.q <= 2:
            subset, factors = _search_univariate(rows, size)
        else:
            subset, factors = _search_multivariate(rows, size, starts, rng)
        support = _expand_mask(is_usable, subset)
        if not (retry_count and _is_ill_conditioned(factors)):
            return support
        initial_rows = X[support]
        retry_count -= 1


def _is_ill_conditioned(factors: Floats) -> bool:
    """Return whether a pivot of the first factor is far from 1, its whitened scale."""
    pivots = factors[0].diagonal()
    ratio: float = max(pivots.max(), 1 / pivots.min())
    return ratio > _MAX_SCALE_RATIO


def _screen_rows(X: Floats, fraction: float, added_widths: Floats) -> tuple[Mask, Mask]:
    """Return the masks of the central rows, and of all but the coordinatewise outliers.

    Each column has a shortest interval that covers this fraction of its values, widened
    by added_widths. A row's distance is its Chebyshev distance from the intervals'
    centers, in units of their widths. The central rows are that fraction of least
    distance. An outlier's distance exceeds 5 times both their largest, and 1.
    """
    ordered = np.sort(_subsample_rows(X, _LARGE_SAMPLE_SIZE).T)
    _, size = ordered.shape
    centers, widths = _find_shortest_intervals(ordered, round(fraction * size))
    widths += added_widths[:, None] + TINY
    distances = np.concatenate(
        [
            abs(np.divide(block, widths, order="C")).max(axis=0)
            for _, block in _center_blocks(X, centers.ravel())
        ]
    )
    radius = np.quantile(distances, fraction, method="lower")  # the h-th least, at h/n
    return distances <= radius, distances <= _SCREENING_CUTOFF * max(radius, 1)


def _whiten_rows(X: Floats, fit: Gaussian, root: Floats) -> tuple[Mask, _WhitenedRows]:
    """Return the mask of the rows with a finite score, and those rows whitened."""
    n, _ = X.shape
    q = fit.rank + 1
    U = np.ones((q, n))
    is_usable = np.empty(n, dtype=bool)
    for rows, z in _whiten_blocks(fit, X):
        is_usable[rows] = _score_whitened(fit, z) < MAX_MAGNITUDE
        U[1:, rows] = z[: fit.rank]
    whitened_root = fit._whitening_rows @ root.T
    D = _CHOLESKY_LOADING * np.eye(q)
    D[1:, 1:] += whitened_root @ whitened_root.T
    return is_usable, _WhitenedRows(_apply_mask(U, is_usable, axis=1), D)


def _search_univariate(rows: _WhitenedRows, h: int) -> tuple[Mask, Floats]:
    """Return the optimal h-subset of rows of dimension 1 or 0, and its factor."""
    z = rows.U[-1]
    window = least_variance_run(z[:, None], h)
    subset = _mark_smallest(abs(z - window.mean()), h)
    return subset, rows.fit_subsets(subset[None])


def _search_multivariate(
    rows: _WhitenedRows, h: int, starts: int, rng: Generator
) -> tuple[Mask, Floats]:
    """Return the h-subset of least determinant that is found, and its factor."""
    n = rows.n
    sample_size = min(n, max(_SEARCH_SAMPLE_SIZE, _SEARCH_ROWS_PER_COLUMN * rows.q))
    sample = rows.select_rows(rng.choice(n, sample_size, replace=False))
    sample_h = sample_size * h // n
    projection_starts, is_separated = _find_projection_starts(sample, sample_h)
    sample = sample.select_rows(np.flatnonzero(~is_separated))
    random_starts = _draw_random_starts(sample, sample_h, starts, rng)
    factors = np.concatenate([random_starts, projection_starts])
    factors = _eliminate_candidates(sample, factors, sample_h, _ELIMINATION_STEPS)
    if sample_size < n:  # steps on a larger subsample leave fewer for all the rows
        larger_size = max(_LARGE_SAMPLE_SIZE, n // _REFINEMENT_STRIDE)
        sample = rows.select_rows(_subsample_rows(np.arange(n), larger_size))
        sample_h = sample.n * h // n
        factors = _eliminate_candidates(sample, factors, sample_h, _REFINEMENT_STEPS)
    return _converge_subset(rows, factors, h)


def _draw_random_starts(
    rows: _WhitenedRows, h: int, starts: int, rng: Generator
) -> Floats:
    """Return a stack of factors, each of the h rows nearest to p + 1 random rows."""
    # As n and p grow, a random start costs more and is less often uncontaminated.
    divisor = _START_DIVISOR + rows.U.size * rows.q / _START_COST_SCALE
    count = math.ceil(starts / divisor)
    drawn = _mark_smallest(rng.random((count, rows.n)), min(rows.q, h))
    d = rows.compute_distances(rows.fit_subsets(drawn))
    d[drawn] = 0  # their distances are tied, and all belong in the subset
    return rows.fit_subsets(_mark_smallest(d, h))


def _find_projection_starts(rows: _WhitenedRows, h: int) -> tuple[Floats, Mask]:
    """Return starts that exclude a cluster, and the mask of any separated clusters.

    Along a direction in which the rows are bimodal, the shortest interval of h rows is
    a start. The MLE is one more. All are affine equivariant. Separated clusters are set
    aside because the determinant prefers a tight cluster plus some uncontaminated rows.
    """
    mle_factor = rows.fit_subsets(np.ones((1, rows.n), dtype=bool))
    W = _invert_factors(mle_factor)[0, 1:]  # W u is the row, whitened by that MLE
    directions = _find_bimodal_directions(W @ rows.U) @ W  # as linear functions of u
    projections = directions @ rows.U
    ordered = np.sort(projections)
    centers, widths = _find_shortest_intervals(ordered, h)
    subsets = _mark_smallest(abs(projections - centers), h)
    noise_variances = np.vecdot(directions @ rows.D, directions, keepdims=True)
    widths += _MIN_SEPARATION * np.sqrt(noise_variances)
    order = _argsort_distinct(widths)
    narrowest = rows.fit_subsets(subsets[order[:_PROJECTION_START_COUNT]])
    starts = np.concatenate([narrowest, mle_factor])

    # A separated cluster lies above a spacing that is wider than the shortest interval.
    upper_ends = ordered[:, 1:]
    is_boundary = (np.diff(ordered) > widths) & (upper_ends > centers)
    cutoffs = upper_ends.min(axis=1, keepdims=True, where=is_boundary, initial=np.inf)
    return starts, _compute_cluster_union((projections >= cutoffs)[order], h)


def _find_bimodal_directions(z: Floats) -> Floats:
    """Return unit directions along which the whitened rows, z's columns, are bimodal.

    The initial directions are the skewness vector mean(|z|^2 z), and some of the rows.
    Damped Newton steps move each direction a towards a fixed point, at which it is
    proportional to mean(z clip(a'z, 0, 1)).
    """
    p, n = z.shape
    iteration_count = min(
        _MIN_PURSUIT_ITERATIONS + _PURSUIT_ITERATION_RATE * p**2 // n,
        _MAX_PURSUIT_ITERATIONS,
    )
    initial = [z @ _sum_squares(z), z.T[: _DIRECTION_COUNT + iteration_count]]
    directions = _normalize_rows(np.vstack(initial))
    for _ in range(iteration_count):
        projections = directions @ z
        clipped = projections.clip(0, 1)
        derivatives = (clipped == projections).sum(axis=1, keepdims=True)
        step = clipped @ z.T - _NEWTON_DAMPING * derivatives * directions
        directions = _normalize_rows(step)
    return directions


def _compute_cluster_union(clusters: Mask, h: int) -> Mask:
    """Return the union of the longest prefix of large clusters that leaves h rows."""
    _, n = clusters.shape
    large = clusters[clusters.sum(axis=1) >= _MIN_CLUSTER_SIZE]
    unions = np.logical_or.accumulate(large)
    union: Mask = np.logical_or.reduce(unions[unions.sum(axis=1) <= n - h])
    return union


def _eliminate_candidates(
    rows: _WhitenedRows, factors: Floats, h: int, step_count: int
) -> Floats:
    """Return the best factor after C-steps that each eliminate the worse candidates.

    A member of a subset pulls the fit towards itself, so C-steps stall early when h / p
    is small. Here a non-member is ranked by its distance after joining, d / (1 + d/h).
    Such a step can raise the determinant, so the incumbent is also retained unchanged.
    """
    k, _, _ = factors.shape
    retained_count: float = k
    subsets = np.ones((1, rows.n), dtype=bool)
    incumbent_count = 0  # there is none before the first ranking
    for _ in range(step_count):
        d = rows.compute_distances(factors)
        stepped = _mark_smallest(d / (1 + d * ~subsets / h), h)
        subsets = np.concatenate([stepped, subsets[:incumbent_count]])
        factors = np.concatenate([rows.fit_subsets(stepped), factors[:incumbent_count]])
        retained_count *= _SURVIVAL_RATE
        order = _argsort_distinct(_compute_half_log_dets(factors))
        retained = order[: math.ceil(retained_count)]
        factors = factors[retained]
        subsets = subsets[retained]
        incumbent_count = 1
    return factors[:1]


def _converge_subset(
    rows: _WhitenedRows, factors: Floats, h: int
) -> tuple[Mask, Floats]:
    """Return the fixed point of C-steps from a stack of one factor, and its factor."""
    subset = np.zeros(rows.n, dtype=bool)
    previous_log_det = math.inf
    while True:
        (d,) = rows.compute_distances(factors)
        stepped = _mark_smallest(d, h)
        if np.array_equal(stepped, subset):
            return subset, factors
        if rows.n < _MIN_ACTIVE_SET_ROWS:
            subset = stepped
            factors = rows.fit_subsets(subset[None])
        else:
            subset, factors = _converge_active_set(rows, d, factors, h)
        (log_det,) = _compute_half_log_dets(factors)
        if log_det >= previous_log_det:  # duplicate rows could be exchanged forever
            return subset, factors
        previous_log_det = log_det


def _converge_active_set(
    rows: _WhitenedRows, d: Floats, factors: Floats, h: int
) -> tuple[Mask, Floats]:
    """Return the fixed point of C-steps that exchange only the rows ranked near h."""
    margin = rows.n // _ACTIVE_SET_DIVISOR
    subset = _mark_smallest(d, h - margin)
    active = np.flatnonzero(_mark_smallest(d, min(rows.n, h + margin)) & ~subset)
    active_rows = rows.select_rows(active, fixed_sums=rows.sum_products(subset[None]))
    subset[active], factors = _converge_subset(active_rows, factors, margin)
    return subset, factors


# --------------------------------------------------------------------------------------
# 14. Iterated reweighting, and the scaled chi-square
#
# The MLE of the h support rows is inefficient, and in a small table far too
# concentrated. Reweighting grows the inliers outwards from the support: fit the
# inliers, retain the support and every row whose score is within a cutoff, and repeat.
# The cutoff is a quantile of the F distribution, as in Cerioli's (2010) single step.
# The iteration and the rest of this section are ours.
#
# If the inliers are not Gaussian, that cutoff would reject the table's own skew. Two
# more steps then take their cutoff from a scaled chi-square, g chi-square(k), matched
# to the mean and variance of the truncated scores. The truncation point is a far
# quantile that the lower half of the scores determine, or an antimode if one comes
# first. So separated outliers do not raise the threshold. Outliers that overlap a heavy
# tail do, by a bounded amount. The final fit's `tail` is estimated in the same way.
#
# The breakdown guarantee. In a complete table, replace k rows by any finite values,
# where k / n < breakdown_value. Then the default's mean, cov and threshold stay within
# bounds that depend on the other rows alone, in exact arithmetic, on these conditions:
#
#   (a) Each column keeps its scale: its spacing (section 12), if it has ties, stays
#       below some bound, and the width of its screening interval stays above some
#       positive bound. Both hold in a column without ties. In a tied column they can
#       fail if the new values are over 98% of the non-modal values, or if over 2% of
#       those approach the mode. So a column of zeros and three -9999s has no scale: it
#       is a binary column in other units. A column that section 12 treats as constant
#       is exempt, provided that k includes the one or two rows that differ in it.
#   (b) The noise slopes of section 12 stay bounded. They are the identity unless, after
#       trimming, some column is binary, or has a residual sd below 1% of its sd.
#   (c) In a long table, the new rows are below the breakdown point in the subsamples
#       too: at most 2,000 rows for the regularization, and 10,000 for the screening.
#
# Proof. Call a quantity bounded if the replaced values cannot move it without limit.
#
#   1. Every column has h original values, and any interval of h values contains one,
#      since h > k. So the shortest interval is bounded. By (a) so are m and the mode,
#      and then f_j and the screening intervals. By (b), D is bounded.
#   2. By (a) those intervals' widths have a lower bound, except in a constant column,
#      where the original rows are at the center. So the h original rows have a bounded
#      Chebyshev distance. Then so has the h-th nearest row, and the rows that pass the
#      screening are bounded. The support is among them, whatever the search finds.
#   3. A row scores at most N - 1 under a fit to N rows that include it, and at most
#      N (N - 1) after the leave-one-out correction. The support is always fitted, and
#      the quartile and the median are order statistics no higher than its count in the
#      reweighting's subsample. So they have a bound in n alone, as have the truncation
#      point and the truncated scores. The scaled chi-square's mean and g are at most
#      the largest of those, so its quantiles are bounded, and so are the cutoff and the
#      final threshold.
#   4. Rows within a bounded cutoff of a bounded fit are bounded, and there are at most
#      22 steps. So the inliers are bounded. Variance inflation adds at most 2 p times
#      their cov.
#
# The bounds are finite, but far wider than what occurs in practice. Nothing is claimed
# about implosion of the cov, nor that the new rows are flagged.
# --------------------------------------------------------------------------------------

_MAX_GAUSSIAN_STEPS = 20  # fewer would stop before convergence on heavy tails
_MAX_TAIL_STEPS = 2  # more lowers both the false-positive rate and the recall, on skew
_CONVERGED_FRACTION = 0.0005  # reweighting stops once no more of the rows change
_SMALL_SAMPLE_COEFFICIENT = 30  # by simulation; more trims fewer rows of a small table
_LOG_PVALUE_RANGE = -2.4, -1.3  # log10 p-values at which the tail weight is 1, and 0
_TRUNCATION_LEVEL = 5e-6  # 1e-6 flags fewer skewed rows, and 1e-4 finds more outliers
_MIN_DIVISOR = 1e-12  # added to a moment of the scores, or a fraction, that may be 0
_DF_GRID = 1, 1e4, 40  # the least and greatest k for the truncation, and the grid size
_WINDOW_RATIO = 2  # a smaller ratio resolves narrower antimodes, and more by chance
_MIN_ANTIMODE_DEPTH = 1.5  # 3 standard errors of sqrt(Poisson count)
_ANTIMODE_PENALTY = 0.24  # less flags second populations, and more masks clusters

# The tests of Gaussianity count no more rows than these. A departure that needs more
# rows to be significant is slight, and the edge of a cluster of outliers can cause it.
_MAX_SKEWNESS_ROWS = 200
_MAX_KURTOSIS_ROWS = 500

# If n - p is below this, a scaled chi-square or a consistency factor would put the
# threshold above any fitted row's possible score. So there is no scaled chi-square, and
# no consistency factor unless some row was trimmed.
_MIN_RESIDUAL_DF = 10


class _ReweightingStep(NamedTuple):
    """One step of reweighting, which retains the support and the scores <= cutoff."""

    is_fitted: Mask  # the inliers that the step started from
    fit: Gaussian  # of those rows, regularized
    cutoff: float


def _iterate_reweighting(
    X: Floats,
    support: Mask,
    inliers: Mask,
    regularization: _Regularization,
    rank: int,
    tail_weight: float,
) -> _ReweightingStep:
    """Return the last step of reweighting a table of this rank from these inliers."""
    n = support.size
    duplicate_fraction = regularization.duplicate_fraction
    remaining_steps = _MAX_TAIL_STEPS if tail_weight else _MAX_GAUSSIAN_STEPS
    while True:
        is_fitted = inliers
        fit = _compute_mle(X.compress(is_fitted, axis=0), regularization.root)
        p = min(fit.rank, rank) or 1
        d = _compute_scores(fit, X)
        # The amount by which D lowers the fitted rows' mean score from p.
        shrinkage = p - d[is_fitted].mean()
        level = _compute_trim_level(n, p)
        cutoff = consistency_factor(p, COVERAGE) * f_threshold(fit.n, p, level)
        if tail_weight:
            scores = _correct_leave_one_out(d, is_fitted, fit.n) + shrinkage
            g, k = _fit_scaled_chi2(scores, support, p, tail_weight, duplicate_fraction)
            cutoff = max(cutoff, g * float(special.chdtri(k, TRIM_LEVEL)))
        else:  # let the inliers grow out of a support that is one duplicated row
            cutoff += shrinkage * duplicate_fraction
        cutoff -= shrinkage
        inliers = support | (d <= cutoff)
        remaining_steps -= 1
        changed_count = np.count_nonzero(inliers != is_fitted)
        if remaining_steps == 0 or changed_count <= _CONVERGED_FRACTION * n:
            return _ReweightingStep(is_fitted, fit, cutoff)


def _correct_leave_one_out(d: Floats, is_fitted: Mask, fitted_count: int) -> Floats:
    """Return the scores, with each fitted row's approximate leave-one-out score.

    A fitted row pulls the fit towards itself. At large p, that would create a spurious
    antimode between the fitted rows and the others.
    """
    return np.where(is_fitted, d / (1 - d / fitted_count), d)


def _compute_trim_level(n: int, p: int) -> float:
    """Return the significance level for trimming: TRIM_LEVEL, or less at small n - p.

    Then selection makes the support too concentrated, and each row that is trimmed by
    chance shrinks the fit and trims more. The formula is ours.
    """
    reduction = math.exp(-_SMALL_SAMPLE_COEFFICIENT * p**0.25 / (n - p))
    return TRIM_LEVEL * max(reduction, (n + p) ** -2)


def _compute_tail_weight(X: Floats) -> float:
    """Return a weight from 0, if the inliers X pass as Gaussian, to 1, if they fail.

    It is continuous, so that one more row cannot change many flags. For whitened
    Gaussian rows z, the skewness mean(d z) is 0, and the kurtosis mean(d^2) is
    p (p+2) (n-1) / (n+1), with variance 8 p (p+2) / n. Trimming divides the kurtosis by
    about the consistency factor. The smaller p-value of the two tests sets the weight.
    """
    fit = _compute_mle(X)
    n = fit.n
    p = fit.rank
    residual_df = n - p
    if p == 0 or residual_df < _MIN_RESIDUAL_DF:
        return 0.0
    z = fit._whitening_rows @ (X - fit.mean).T
    d = _sum_squares(z)
    skewness = z @ d / n
    kurtosis = d @ d / n

    # With the mean estimated, a row's influence on the skewness is (d - kurtosis/p) z.
    # This is the variance of that, averaged over the p entries.
    variance = (d - kurtosis / p) ** 2 @ d / (n * p) + _MIN_DIVISOR
    statistic = min(residual_df, _MAX_SKEWNESS_ROWS) * skewness @ skewness / variance
    skewness_pvalue = special.chdtrc(p, statistic)

    asymptotic = p * (p + 2)
    expected = asymptotic * (n - 1) / (n + 1) / consistency_factor(p, COVERAGE)
    standard_error = math.sqrt(8 * asymptotic / min(residual_df, _MAX_KURTOSIS_ROWS))
    kurtosis_pvalue = special.ndtr((expected - kurtosis) / standard_error)

    log_pvalue = np.log10(min(skewness_pvalue, kurtosis_pvalue))
    return float(np.interp(log_pvalue, _LOG_PVALUE_RANGE, (1, 0)))


def _fit_scaled_chi2(
    d: Floats, support: Mask, p: int, weight: float, duplicate_fraction: float
) -> _ScaledChiSquare:
    """Return (g, k) such that the truncated scores have mean g k and variance 2 g^2 k.

    A weight below 1 interpolates geometrically towards the Gaussian's g = 1, k = p.

    Duplicates of one row shrink the fit, which divides the other rows' scores by their
    fraction. The duplicates have the lowest scores, and are mostly excluded, since the
    distribution is unimodal. An antimode below the other rows' mean score is ignored.
    """
    ordered = np.sort(d)
    last = int(support.sum()) - 1  # no score up to here exceeds all of the support's
    distinct_fraction = 1 - duplicate_fraction + _MIN_DIVISOR
    gaussian_cutoff = chi2_threshold(p, _TRUNCATION_LEVEL) / distinct_fraction
    cutoff = max(_compute_truncation_cutoff(ordered, last), gaussian_cutoff)
    antimode = _find_antimode(ordered[last:].clip(min=p / distinct_fraction))
    truncated = ordered[ordered <= min(cutoff, antimode)]
    duplicate_count = int(_discount_duplicates(duplicate_fraction, p) * truncated.size)
    truncated = truncated[duplicate_count:]
    mean = truncated.mean() + _MIN_DIVISOR
    g = truncated.var() / (2 * mean) + _MIN_DIVISOR
    k = mean / g
    return float(g**weight), float(k**weight * p ** (1 - weight))


def _compute_truncation_cutoff(sorted_scores: Floats, max_index: int) -> float:
    """Return a far quantile of the scaled chi-square with the scores' Q1 and median.

    Rows that move outwards can only shift those two quantiles among the other rows'
    scores, so the cutoff has the median's breakdown point. The median's index is at
    most max_index, so it is the lower median if the support is exactly half of a
    sample.
    """
    median_index = min(sorted_scores.size // 2, max_index)
    quartile = sorted_scores[median_index // 2]
    median = sorted_scores[median_index] + TINY
    upper_tails = [[0.75], [0.5], [_TRUNCATION_LEVEL]]
    quartiles, medians, cutoffs = special.chdtri(np.geomspace(*_DF_GRID), upper_tails)
    ratio = np.interp(quartile / median, quartiles / medians, cutoffs / medians)
    return float(ratio * median)


def _find_antimode(sorted_scores: Floats) -> float:
    """Return the deepest antimode of the log scores, or inf if none is significant.

    For each score d, count the scores in (d, _WINDOW_RATIO * d]. The depth is how far
    the square root of that count lies below its maximum at higher scores, minus a
    penalty: the more rows an antimode cuts off, the deeper it must be.
    """
    d = sorted_scores
    ordinals = np.arange(d.size) + 1
    counts = np.searchsorted(d, _WINDOW_RATIO * d, "right") - ordinals
    later_maxima = np.maximum.accumulate(counts[::-1])[::-1]
    penalties = _ANTIMODE_PENALTY * np.sqrt(d.size - ordinals)
    depths = np.sqrt(later_maxima + 1) - np.sqrt(counts) - penalties
    if depths.max() < _MIN_ANTIMODE_DEPTH:
        return math.inf
    window_start: float = d[depths.argmax()]
    return window_start * math.sqrt(_WINDOW_RATIO)


# --------------------------------------------------------------------------------------
# 15. The MCD of an incomplete table
#
# Stochastic EM wraps the complete-data fit, whether that is the default or the
# textbook: draw the missing values from their conditional distribution under the fit,
# refit the completed table, and repeat. Imputing the conditional means would put the
# incomplete rows on hyperplanes, which the determinant prefers. For e ~ N(0, cov), a
# draw for the row y is impute(y - e) + e. The initial draws and the treatment of ties
# are ours.
#
# Section 14's guarantee does not cover an incomplete table. Outliers can be the
# majority of a column's observed values, and then determine its imputed values too.
# A constraint is found if over 4 p complete rows represent the table, or if most rows
# observe all its columns, which have no ties. Otherwise the fit may keep its full rank.
# --------------------------------------------------------------------------------------

_STEPS_PER_MISSING_FRACTION = 18  # fewer mask clusters; more flag skewed rows
_MAX_VOLUME_RATIO = 0.5  # more favors fits of few rows that are tight by chance
_MAX_IMPUTATION_STEPS = 100  # more would approach a constraint more closely
_CONVERGED_RESIDUAL_RATIO = 0.9  # a larger value mistakes the draws' noise for progress
_IMPUTATION_SAMPLE_SIZE = 1500  # more rows give slightly better draws, and take longer
_MAX_DRAW_COUNT = 10  # with fewer, more rows of one-hot columns stay unrounded


class _Histogram(NamedTuple):
    """The distribution of one column's observed values."""

    values: Floats  # distinct and sorted
    frequencies: Floats  # 0 for an extreme value
    is_category: Mask


def _run_stochastic_em(
    X: Floats,
    h: float | None,
    fit_complete: Callable[[Floats, float | None], MCD],
    rng: Generator,
) -> MCD:
    """Return fit_complete(completed X, h), after iterating the draws on a subsample."""
    n, p = X.shape
    histograms = list(map(_compute_histogram, X.T))
    sample_size = max(_IMPUTATION_SAMPLE_SIZE, _SEARCH_ROWS_PER_COLUMN * p)
    sample = _subsample_rows(X, sample_size)
    sample_h = np.clip(h / n, 0.5, 1) if isinstance(h, (int, np.integer)) else h

    donors = np.column_stack(
        [
            rng.choice(each.values, len(sample), p=each.frequencies)
            for each in histograms
        ]
    )
    fit = fit_complete(np.where(np.isnan(sample), donors, sample), sample_h)

    # Those independent draws hide the constraints, which the complete rows reveal. So
    # start from the complete rows if their fit is clearly tighter, and covers most
    # rows.
    is_observed = np.isfinite(X)
    complete = X[_subsample_rows(np.flatnonzero(is_observed.all(axis=1)), sample_size)]
    if len(complete) > _MIN_ROWS_PER_COLUMN * p:
        candidate = fit_complete(complete, sample_h)
        volume_ratio = np.nanprod(candidate.factor.diagonal() / fit.factor.diagonal())
        if volume_ratio < _MAX_VOLUME_RATIO and candidate.flag(sample).mean() < 0.5:
            fit = candidate

    # EM converges more slowly as more values are missing. A strong correlation
    # converges last, so also continue while the least relative residual sd is falling.
    observed_fraction = is_observed.mean(axis=0)
    min_steps = 1 + _STEPS_PER_MISSING_FRACTION * (1 - observed_fraction.mean())
    residual_sd = 1.0
    for step in range(1, _MAX_IMPUTATION_STEPS):
        fit = fit_complete(_draw_missing_values(fit, sample, histograms, rng), sample_h)
        converged_sd = _CONVERGED_RESIDUAL_RATIO * residual_sd
        residual_sd = np.min(fit.factor.diagonal() / fit._sd)
        if step >= min_steps and residual_sd >= converged_sd:
            break
    fit = fit_complete(_draw_missing_values(fit, X, histograms, rng), h)
    return replace(fit, observed_fraction=observed_fraction)


def _compute_histogram(column: Floats) -> _Histogram:
    """Return the distribution of a column's observed values, without extreme ones.

    Drawing an outlier for a missing value would contaminate one more row. The screening
    is on the distinct values, so that it keeps both values of a binary column.
    """
    observed = _subsample_rows(column[np.isfinite(column)], _REGULARIZATION_SAMPLE_SIZE)
    values, counts = np.unique(observed, return_counts=True)
    majority = (values.size // 2 + 1) / values.size
    _, is_retained = _screen_rows(values[:, None], majority, np.zeros(1))
    counts *= is_retained
    is_category = counts > _MAX_RARE_COUNT + _MIN_CATEGORY_FRACTION * observed.size
    return _Histogram(values, counts / counts.sum(), is_category)


def _draw_missing_values(
    fit: Gaussian, X: Floats, histograms: list[_Histogram], rng: Generator
) -> Floats:
    """Return X with each missing value drawn from its conditional distribution.

    The variance is multiplied by (n + p) / (n - p), the ratio of a regression's
    prediction error to its fitted residual variance. Otherwise a small fit would shrink
    with each step. A draw is rounded to the nearest observed value if that is a
    category, so that ties remain ties. If rounding makes a row violate a
    constraint, it is drawn again, and after the last attempt is left unrounded.
    """
    inflation = (fit.n + fit.rank) / (fit.n - fit.rank)
    completed = X.copy()
    rows = np.flatnonzero(np.isnan(X).any(axis=1))
    for _ in range(_MAX_DRAW_COUNT):
        Y = X[rows]
        is_missing = np.isnan(Y)
        noise = rng.standard_normal(Y.shape) @ (fit.factor * inflation**0.5)
        draws = fit.impute(Y - noise) + noise
        np.copyto(Y, np.where(np.isfinite(draws), draws, fit.mean), where=is_missing)
        rounded = _round_to_categories(Y, is_missing, histograms)
        completed[rows] = rounded
        if not fit._is_singular:
            break
        is_rejected = np.isinf(fit.score(rounded)) & np.isfinite(fit.score(Y))
        rows = rows[is_rejected]
        completed[rows] = Y[is_rejected]
        if not rows.size:
            break
    return completed


def _round_to_categories(
    Y: Floats, is_drawn: Mask, histograms: list[_Histogram]
) -> Floats:
    """Return Y with each draw moved to its nearest observed value, if a category."""
    rounded = Y.copy()
    columns = zip(rounded.T, is_drawn.T, histograms, strict=True)
    for column, rows, (values, _, is_category) in columns:
        drawn = column[rows]
        nearest = np.searchsorted((values[1:] + values[:-1]) / 2, drawn)
        column[rows] = np.where(is_category[nearest], values[nearest], drawn)
    return rounded


# --------------------------------------------------------------------------------------
# 16. fit_mcd and outliers
#
# The public functions validate their arguments, run either the five stages of sections
# 12 to 14 or Part I's Fast-MCD with section 8's arithmetic, and report an exact fit.
# --------------------------------------------------------------------------------------

_MAX_COLUMNS = 1000  # the search's time and memory grow with p^3
_MAX_STARTS = 100_000
_LOG_OF_ZERO = -1e5  # so low that a lower rank wins, but fits of one rank still compare


class ExactFitWarning(UserWarning):
    """Most rows satisfy a linear constraint exactly, and any other row scores inf.

    The default fit tolerates an error in the last recorded digit, and float32 rounding.
    A column that is constant except in one or two rows is such a constraint.
    With `textbook=True`, any h rows that are tied in one column are an exact fit.
    """


def fit_mcd(
    X: Data,
    *,
    h: float | None = None,
    starts: int = DEFAULT_STARTS,
    tail: bool = True,
    textbook: bool = False,
    rng: Seed = 0,
) -> MCD:
    """Return a Gaussian fitted robustly, by the reweighted MCD.

    Find the h rows whose covariance has the least determinant, and then refit on all
    the rows near them. Missing values are drawn from their conditional distribution, so
    incomplete rows can be in `support` and `inliers`. A row with an infinite value, or
    with no observed value, is in neither, and does not count towards n below.

    X         a table of n rows and p <= 1,000 columns, with n >= p + 2, and with as
              many observed values as `fit_mle` needs
    h         the subset size, from (n + p + 1) // 2, the default and the most robust,
              to n, which gives the MLE of a complete table; or a fraction of n, as a
              float from 0.5 to 1. Unless `textbook`, p here is the rank of X.
    starts    the textbook's number of random starts, from 1 to 100,000. The default
              draws at most a quarter of that, and adds projection-pursuit starts.
    tail      if False, use the Gaussian null distributions alone, and never a scaled
              chi-square. That suits a Gaussian process whose faults form a heavy tail.
    textbook  if True, run Part I's `fast_mcd`, and not the stages that open Part II
    rng       anything that np.random.default_rng accepts. A seed reproduces a fit
              within one version of numpy.

    Raise ValueError if an argument is outside those limits, if `X` is not numeric, or
    if extreme rows among the inliers make their covariance lose rank in float64. Warn
    with ExactFitWarning if some rows violate a constraint that the inliers satisfy.

    The two guarantees below hold for complete tables, and not for incomplete ones.

    For one seed the textbook fit is affine equivariant, unless two windows of a single
    column are tied, or exact fits on two hyperplanes compete. So is the default on
    columns without ties, unless its first subset contains a coordinatewise outlier, so
    that it searches again. Rows beyond 10,000 standard deviations cause enough rounding
    error to lead it to another subset that is about as good.

    Contamination below `breakdown_value` cannot move the default's mean, cov or
    threshold without bound, on the conditions in section 14. That does not mean that it
    is flagged. A nearby cluster can pass as the tail of a skewed column, or as a
    category if it is one common value. In over 1,000 rows, a tight cluster of nearly
    half of them can win. Three or more -9999s in a constant column make it binary, and
    give it their scale.
    """
    table = _drop_empty_columns(_read_table(X))
    return _fit_mcd_table(table, h, starts, tail, textbook, rng)


def outliers(
    X: Data,
    alpha: float = 0.01,
    *,
    h: float | None = None,
    starts: int = DEFAULT_STARTS,
    tail: bool = True,
    textbook: bool = False,
    rng: Seed = 0,
) -> Mask:
    """Return the mask of the rows of `X` that are outliers at false-alarm rate `alpha`.

    This is `fit_mcd(X, ...).flag(X, alpha, in_sample=True)`. See `fit_mcd` for `h`,
    `starts`, `tail`, `textbook` and `rng`, and for what it raises. Also raise
    ValueError unless 0 < alpha < 1.

    >>> outliers([10, 11, 12, 13, 40])
    array([False, False, False, False,  True])
    """
    _validate_alpha(alpha)
    table = _drop_empty_columns(_read_table(X))
    fit = _fit_mcd_table(table, h, starts, tail, textbook, rng)
    return fit.flag(table.values, alpha, in_sample=True)


def _fit_mcd_table(
    table: _Table, h: float | None, starts: int, tail: bool, textbook: bool, rng: Seed
) -> MCD:
    """Return the MCD of the usable rows, indexed by the rows of the entire table."""
    _, p = table.values.shape
    if p > _MAX_COLUMNS:
        raise ValueError(
            f"X must have at most {_MAX_COLUMNS:,} columns, got {p}{_PCA_ADVICE}"
        )
    _check_integer("starts", starts, 1, _MAX_STARTS)
    is_complete, is_incomplete = _find_usable_rows(table, min_residual_df=2)
    is_used = is_complete | is_incomplete
    X = _apply_mask(table.values, is_used)
    rng = np.random.default_rng(rng)

    def fit_complete(X: Floats, h: float | None) -> MCD:
        if textbook:
            return _fit_textbook_mcd(X, h, starts, rng)
        return _fit_default_mcd(X, h, starts, tail, rng)

    with np.errstate(all="ignore"):  # distant rows overflow, and then score inf
        if is_incomplete.any():
            fit = _run_stochastic_em(X, h, fit_complete, rng)
        else:
            fit = fit_complete(X, h)
        mcd = replace(
            fit,
            columns=table.columns,
            raw=replace(fit.raw, columns=table.columns),
            support=np.flatnonzero(is_used)[fit.support],
            inliers=_expand_mask(is_used, fit.inliers),
        )
        if mcd._is_singular:
            _warn_of_exact_fit(mcd, mcd.impute(X))
    return mcd


def _resolve_subset_size(h: float | None, n: int, p: int) -> int:
    """Return the subset size for an h given as a count, a fraction or None."""
    min_h = (n + p + 1) // 2
    if h is None:
        return min_h
    if isinstance(h, (float, np.floating)) and 0.5 <= h <= 1:
        return max(min_h, round(h * n))
    _check_integer("h", h, min_h, n, ", or a float from 0.5 to 1")
    return int(h)


@dataclass(frozen=True, eq=False)
class _StableNormal(Normal):
    """Part I's model with section 8's arithmetic, for rows in their column units.

    Scores and log-determinants are rounded, so that rounding error breaks no tie.
    """

    fit: Gaussian
    data_rank: int  # above the fit's rank if distant rows have absorbed the others
    limit = math.inf

    @classmethod
    def mle(cls, X: Data) -> Self:
        fit = _compute_mle(X)
        rank = fit.rank
        if fit._is_singular:
            rank = max(rank, _compute_rank_lower_bound(X))
        return cls(fit.mean, fit.cov, fit.n, fit, rank)

    def score(self, Y: Data) -> Floats:
        return _compute_scores(self.fit, Y).round(_COMPARISON_DECIMALS)

    def log_det(self) -> float:
        if self.data_rank > self.fit.rank:
            return math.inf
        logs = np.fmax(2 * np.log(self.fit.factor.diagonal()), _LOG_OF_ZERO)
        return round(math.fsum(logs), _COMPARISON_DECIMALS)

    def rank(self) -> int:
        return self.data_rank

    def scaled(self, c: float) -> Self:
        fit = replace(self.fit, factor=self.fit.factor * math.sqrt(c))
        return replace(self, cov=fit.cov, fit=fit)


def _fit_textbook_mcd(X: Floats, h: float | None, starts: int, rng: Generator) -> MCD:
    """Return Part I's Fast-MCD of complete rows, at any scale and rank."""
    n, p = X.shape
    units = _compute_column_units(X)
    size = _resolve_subset_size(h, n, p)
    solution = fast_mcd(X / units, h=size, starts=starts, rng=rng, model=_StableNormal)

    def restore_units(normal: Normal) -> Gaussian:
        model = cast(_StableNormal, normal)
        fit = model.fit
        _check_rank_preserved(fit.rank, model.data_rank)
        return Gaussian(fit.mean * units, fit.factor * units, fit.n, None, "raw")

    fit = restore_units(solution.reweighted)
    raw = restore_units(solution.raw)
    inliers = np.isin(np.arange(n), solution.inliers)
    return MCD(
        fit.mean, fit.factor, fit.n, None, "textbook", raw, solution.support, inliers
    )


def _fit_default_mcd(
    X: Floats, h: float | None, starts: int, tail: bool, rng: Generator
) -> MCD:
    """Return the default MCD of complete rows, by the stages of sections 12 to 14."""
    n, _ = X.shape
    small_sample = _subsample_rows(X, _REGULARIZATION_SAMPLE_SIZE)
    rank = _estimate_data_rank(_compute_mle(small_sample), small_sample)
    h = _resolve_subset_size(h, n, rank or 1)
    subset_fraction = h / n
    regularization = _estimate_regularization(X, small_sample, subset_fraction)
    support = _find_support(X, h, subset_fraction, regularization, starts, rng)
    raw = _fit_trimmed_rows(_apply_mask(X, support), subset_fraction)

    # Reweighting runs on a subsample that is stratified by membership of the support.
    indices = _subsample_rows(np.argsort(support, kind="stable"), _LARGE_SAMPLE_SIZE)
    sample = X[indices]
    sample_support = support[indices]
    step = _iterate_reweighting(
        sample, sample_support, sample_support, regularization, rank, tail_weight=0
    )
    tail_weight = _compute_tail_weight(sample[step.is_fitted]) if tail and h < n else 0
    if tail_weight:
        step = _iterate_reweighting(
            sample, sample_support, step.is_fitted, regularization, rank, tail_weight
        )
    inliers = support | (_compute_scores(step.fit, X) <= step.cutoff)

    inlier_rows = _apply_mask(X, inliers)
    if inliers.all() and (h == n or n - rank < _MIN_RESIDUAL_DF):
        fit = _fit_trimmed_rows(inlier_rows, 1)
    else:
        fit = _fit_trimmed_rows(inlier_rows, COVERAGE)
        fit = _inflate_variances(fit, regularization)
    scaled_chi2 = None
    if tail_weight:
        d = _compute_scores(fit, sample)
        d = _correct_leave_one_out(d, inliers[indices], fit.n)
        scaled_chi2 = _fit_scaled_chi2(
            d, sample_support, fit.rank, tail_weight, regularization.duplicate_fraction
        )
    support_indices = np.flatnonzero(support)
    return MCD(
        fit.mean, fit.factor, fit.n, None, "mcd", raw, support_indices, inliers,
        tail=scaled_chi2,
    )  # fmt: skip


def _fit_trimmed_rows(X: Floats, fraction: float) -> Gaussian:
    """Return the MLE of X, with cov times the consistency factor for this fraction."""
    fit = _compute_checked_mle(X)
    c = consistency_factor(fit.rank or 1, fraction)
    return replace(fit, factor=fit.factor * math.sqrt(c), method="raw")


def _warn_of_exact_fit(fit: Gaussian, X: Floats) -> None:
    """Warn of the constraints that some rows violate; for the textbook, of all."""
    blocks = [_find_violations(z, fit.rank) for _, z in _whiten_blocks(fit, X)]
    violations = np.hstack(blocks)
    dependent = np.flatnonzero(fit._is_dependent)
    equations = [
        _format_constraint(fit, j, w)
        for j, w, rows in zip(dependent, fit._constraints, violations, strict=True)
        if rows.any() or fit.method == "textbook"
    ]
    if equations:
        n, _ = X.shape
        violator_count = violations.any(axis=0).sum()
        message = (
            f"exact fit of rank {fit.rank}: {n - violator_count} of {n} rows satisfy "
            f"{_format_list(equations)}; the other {violator_count} score inf"
        )
        warnings.warn(message, ExactFitWarning, stacklevel=4)  # at the user's call


def _format_constraint(fit: Gaussian, j: np.intp, w: Floats) -> str:
    """Return w' (y - mean) = 0 solved for column j, such as "total = a + 2*b - 1"."""
    labels = fit.columns or range(w.size)
    names = [label if isinstance(label, str) else f"x[{label}]" for label in labels]
    negligible = _compute_norms(fit._whitening_rows)
    w = np.where(abs(w) > negligible, w, 0)
    slopes = w / w[j]
    terms = [f"{-slopes[i]:.6g}*{names[i]}" for i in np.flatnonzero(w[:j])]
    if abs(w @ fit.mean) > 1:
        terms.append(f"{slopes @ fit.mean:.6g}")
    text = f"{names[j]} = {' + '.join(terms) or 0}"
    return text.replace("+ -", "- ").replace(" 1*", " ").replace(" -1*", " -")


def c_step(X: Data, subset: ArrayLike) -> Indices:
    """Return the sorted indices of the len(subset) rows nearest to the MLE of a subset.

    This is one C-step, at any scale and rank, so the determinant never increases. `X`
    is a table without missing values, and `subset` holds the distinct indices of more
    than p finite rows. Raise ValueError otherwise.

    >>> c_step([0, 1, 2, 3, 50], [0, 1, 4]).tolist()
    [1, 2, 3]
    """
    X = _read_table(X).values
    for i, j in np.argwhere(np.isnan(X)):  # raise for the first one
        raise ValueError(
            f"X must have no missing value, got NaN in row {i}, column {j}"
        )
    n, p = X.shape
    indices = np.asarray(subset)
    _check_integer("the size of subset", indices.size, p + 1)
    is_member = np.isin(np.arange(n), indices)
    if indices.dtype.kind not in "iu" or is_member.sum() != indices.size:
        raise ValueError(
            f"subset must hold distinct row indices from 0 to {n - 1}, got "
            f"{subset!r:.80}"
        )
    members = _validate_table("X[subset]", X[is_member], math.inf)
    with np.errstate(all="ignore"):  # a distant row's score overflows when rounded
        return nearest(X, _StableNormal.mle(members), indices.size)


# --------------------------------------------------------------------------------------
# 17. Column contributions
#
# `explain` attributes a score to columns. With P = cov^-1, omitting column j reduces
# the score by (P (y - mean))_j^2 / P_jj, the squared standardized residual of that
# column given the others. This follows from the inverse of a partitioned matrix.
# --------------------------------------------------------------------------------------


def _compute_marginal_contributions(fit: Gaussian, Y: Floats) -> Floats:
    """Return the contributions under each row's marginal, and 0 where missing.

    With the missing values imputed, P (y - mean) is the marginal's too. But P_jj is
    reduced by the part of column j's whitened direction that lies in the span of Q.
    """
    if _has_finite_sum(Y):
        return _compute_contributions(fit, Y)
    imputed = Y.copy()
    remaining = np.ones(Y.shape)
    directions = fit._independent_factor @ fit._contribution_matrix
    for rows, _ in _group_by_missing_count(Y):
        imputed[rows], Q1 = _condition_on_observed(fit, Y[rows])
        remaining[rows] -= np.sum((Q1 @ directions) ** 2, axis=1)
    contributions = _compute_contributions(fit, imputed) / remaining

    # That subtraction cancels in a collinear column, and a missing value can release
    # a column from its constraint. So such a column is omitted, and the row rescored.
    is_missing = np.isnan(Y)
    is_collinear = _find_collinear_columns(fit)
    rows = np.flatnonzero(is_missing @ is_collinear)
    d, ranks = _compute_marginal_scores(fit, Y[rows])
    for j in np.flatnonzero(is_collinear):
        omitted = Y[rows]
        omitted[:, j] = np.nan
        reduced, reduced_ranks = _compute_marginal_scores(fit, omitted)
        is_free = (reduced_ranks < ranks) & np.isfinite(d)
        reductions = np.fmax(d - np.nan_to_num(reduced), 0)  # an empty row scores NaN
        contributions[rows[is_free], j] = reductions[is_free]
    contributions[is_missing] = 0
    return contributions


def _compute_contribution_matrix(fit: Gaussian) -> Floats:
    """Return the matrix of P_ij / sqrt(P_jj), computed without squaring.

    Changing value j moves the whitened row z along row j of W. Column j of this matrix
    maps y - mean to z's component in that direction, whose square is the contribution.
    """
    W = fit._whitening_rows.T
    if fit._is_singular:  # whiten by the pseudo-inverse in standardized units
        standardized = fit._independent_factor / fit._sd
        W = np.linalg.pinv(standardized) * (fit.factor.any(axis=0) / fit._sd)[:, None]
    matrix: Floats = W @ _normalize_rows(W).T
    return matrix


def _compute_contributions(fit: Gaussian, Y: Floats) -> Floats:
    """Return each column's contribution to the score of each complete row."""
    contributions: Floats = ((Y - fit.mean) @ fit._contribution_matrix) ** 2
    is_infinite = _compute_scores(fit, Y) == np.inf
    is_dominant = _find_dominant_columns(fit, Y[is_infinite])
    contributions[is_infinite] = np.where(is_dominant, np.inf, 0)
    return contributions


def _find_dominant_columns(fit: Gaussian, Y: Floats) -> Mask:
    """Return the mask of the columns of maximal contribution, for rows scoring inf."""
    W = fit._whitener
    z = _normalize_rows(Y - fit.mean) @ W
    components = abs(z @ _normalize_rows(W).T)
    is_maximal: Mask = np.isclose(components / components.max(axis=1, keepdims=True), 1)
    return is_maximal | np.isinf(Y)


# --------------------------------------------------------------------------------------
# 18. Merging and serialization
#
# For complete rows, the mean, the covariance and n are sufficient, so MLEs combine
# exactly, by the law of total covariance. A saved fit holds the factor, and not the
# covariance, so that it reproduces every score. Each format remains readable.
# --------------------------------------------------------------------------------------

# For each format, the values of the fields that later formats added.
_ADDED_FIELDS: dict[int, dict[str, float | None]] = {
    1: {"tail": None, "observed_fraction": 1.0},
    2: {"observed_fraction": 1.0},
    3: {},
}


def merge(*parts: Gaussian | Data) -> Gaussian:
    """Return the MLE of all the rows of `parts`, each a table or a result of `fit_mle`.

    For tables, that is `fit_mle` of their concatenation. A fit stands for its n rows:

        mean = sum w_i mean_i, where w_i = n_i / n
        cov = sum w_i (cov_i + (mean_i - mean)(mean_i - mean)')

    That is exact for a fit of complete rows. A fit of an incomplete table enters with
    the values that it imputed, which the other parts cannot revise. So the result only
    approximates the MLE: pass the table itself if its missing values are not scattered.

    Named columns are matched by name, and take the order of the first named part. Raise
    ValueError if a part is an MCD, if the columns differ, or if `fit_mle` would raise
    for the concatenated rows.
    """
    tables = [_read_part(part) for part in parts]
    names = next((table.columns for table in tables if table.columns), None)
    p = max((table.values.shape[1] for table in tables), default=0)
    blocks = [np.empty((0, p))]
    fits = []
    for part, table in zip(parts, tables, strict=True):
        if isinstance(part, Gaussian):
            mean, fraction, *root = _align_columns(table, names, p)
            factor = _compute_mle(mean[None], np.array(root)).factor
            fits.append(
                replace(part, mean=mean, factor=factor, observed_fraction=fraction)
            )
        elif table.values.size:
            blocks.append(_align_columns(table, names, p))
    table = _Table(np.vstack(blocks), names, False)
    return _fit_mle_table(table if fits else _drop_empty_columns(table), fits)


def _read_part(part: Gaussian | Data) -> _Table:
    """Return a table, or an MLE fit as rows: its mean, observed fraction and factor."""
    if not isinstance(part, Gaussian):
        return _read_table(part)
    if part.method != "mle":
        raise ValueError(
            f"parts must be MLE fits or tables, got method={part.method!r}: an MCD "
            "cannot be merged"
        )
    rows = np.broadcast_arrays(part.mean, part.observed_fraction, *part.factor)
    return _Table(np.array(rows), part.columns, False)


def _align_columns(table: _Table, names: Names, p: int) -> Floats:
    """Return the table's values, with its columns in the order of the p names."""
    X, columns, _ = table
    _, width = X.shape
    if width != p:
        raise ValueError(f"parts must have equal widths, got {p} and {width} columns")
    if not (names and columns):
        return X
    if {*names} != {*columns}:
        raise ValueError(
            "parts must have the same column names, but only some have "
            + _format_list(sorted(map(repr, {*names} ^ {*columns})))
        )
    return X[:, list(map(columns.index, names))]


def from_dict(d: Mapping[str, Any]) -> Gaussian:
    """Return the fit that `to_dict` saved as `d`. It scores new rows identically.

    Raise ValueError if the format is unknown, or if a key is missing or invalid.
    """
    version = d.get("format") if isinstance(d, Mapping) else None
    if version not in (1, 2, 3):
        raise ValueError(f"d['format'] must be 1, 2 or 3, got {version!r:.80}")
    try:
        d = {**d, **_ADDED_FIELDS[version]}
        names = d["columns"]
        tail = d["tail"]
        fraction = d["observed_fraction"]
        fit = Gaussian(
            _validate_vector("'mean'", d["mean"]),
            _validate_table("'factor'", d["factor"], math.inf),
            _restore_integer(d["n"]),
            tuple(map(_restore_integer, names)) if isinstance(names, list) else names,
            d["method"],
            tail=tail and tuple(_validate_vector("'tail'", tail).tolist()),
            observed_fraction=(
                1.0
                if fraction == 1
                else _validate_vector("'observed_fraction'", fraction)
            ),
        )
        _check_saved_fit(fit)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"d is not a valid saved fit: {error!r:.200}") from error
    return fit


def _restore_integer(value: Data) -> Data:
    """Return an integral float as an int, since some JSON parsers have only floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_saved_fit(fit: Gaussian) -> None:
    """Raise ValueError unless the fields are consistent with one another."""
    p = fit.mean.size
    if fit.factor.shape != (p, p):
        raise ValueError(f"'factor' must have shape {p, p}, got {fit.factor.shape}")
    is_independent = fit.factor.diagonal() > 0
    if not np.array_equal(fit.factor, np.triu(fit.factor) * is_independent[:, None]):
        raise ValueError(
            "'factor' must be upper triangular, with a positive diagonal entry in each "
            f"nonzero row, got {fit.factor.tolist()}"
        )
    _check_integer("'n'", fit.n, fit.rank + 1)
    fraction = fit.observed_fraction
    is_valid = np.all((fraction > 0) & (fraction <= 1))
    if not is_valid or np.shape(fraction) not in ((), (p,)):
        raise ValueError(
            f"'observed_fraction' must be 1, or {p} numbers in (0, 1], got {fraction}"
        )
    methods = "mle", "mcd", "textbook", "raw"
    if fit.method not in methods:
        raise ValueError(f"'method' must be one of {methods}, got {fit.method!r}")
    names = fit.columns
    if names is not None and not (
        isinstance(names, tuple) and len(names) == len({*names}) == p
    ):
        raise ValueError(f"'columns' must be {p} distinct names, got {names!r}")
    if fit.tail and not (len(fit.tail) == 2 and min(*fit.tail, fit.rank) > 0):
        raise ValueError(
            f"'tail' must be two positive numbers at a positive rank, got {fit.tail}"
        )


# --------------------------------------------------------------------------------------
# 19. Empirical breakdown and influence
#
# Section 5's measures for any estimator and table, computed by contaminating the table:
# the finite-sample replacement breakdown point, and the sensitivity curve.
# --------------------------------------------------------------------------------------

type _Estimator = Callable[[Floats], ArrayLike]


def _select_finite_rows(table: _Table) -> Floats:
    """Return the rows without a NaN or an inf, or raise unless they exceed p."""
    rows: Floats = table.values[np.isfinite(table.values).all(axis=1)]
    n, p = rows.shape
    _check_shape(n, p, min_residual_df=1)
    return rows


def empirical_breakdown(estimator: _Estimator, X: Data) -> float:
    """Return the least fraction of replaced rows found to break down `estimator`, or 1.

    `estimator` is called with the finite rows of the table `X`, as an (n, p) array.
    The first m rows become copies of a distant point, and the estimate has broken down
    if it grows with that point's distance. They also become copies of the last row, and
    it has broken down if it is not finite: return a log-determinant to detect
    implosion. Other replacements might need fewer rows, so the result is an upper
    bound.

    Raise ValueError unless `X` is numeric, with more finite rows than columns.

    >>> [empirical_breakdown(f, range(10)) for f in (np.mean, np.median)]
    [0.1, 0.5]
    """
    table = _read_table(X)
    rows = _select_finite_rows(table)
    n = len(rows)
    last_row = rows[-1]
    step = n * (np.ptp(rows, axis=0) + 1e-6 * _compute_column_units(rows))  # positive

    def estimate_replaced(m: int, row: Floats) -> Floats:
        replaced = rows.copy()
        replaced[:m] = row
        return np.asarray(estimator(replaced))

    original = estimate_replaced(0, last_row)
    tolerance = 1e-9 * abs(original).max()
    for m in range(1, n):
        near_bias, far_bias = (
            abs(estimate_replaced(m, last_row + distance * step) - original).max()
            for distance in (1e4, 1e8)
        )
        is_bounded = far_bias <= 100 * near_bias + tolerance < np.inf
        if not (is_bounded and np.isfinite(estimate_replaced(m, last_row)).all()):
            return m / n
    return 1.0


def empirical_influence(
    estimator: _Estimator, X: Data, x: Data, copies: int = 1
) -> Floats:
    """Return the change in an estimate per unit of contamination at the row `x`.

    For the `estimator` T, and m = `copies`, it is (T(X and m copies of x) - T(X)) / e,
    where e = m / (n + m). It approaches the influence function as n grows and e falls.
    An estimator that jumps between subsets, as the MCD does, needs many copies. T is
    called with the finite rows of the table `X`, as an (n, p) array.

    Raise ValueError unless `X` is numeric, with more finite rows than columns, `x` is
    one finite row with its columns, and `copies` is an integer >= 1.

    >>> float(empirical_influence(np.mean, [-1, 0, 1], 8))
    8.0
    """
    table = _read_table(X)
    rows = _select_finite_rows(table)
    n, p = rows.shape
    _check_integer("copies", copies, 1)
    point = _validate_vector("x", _read_table([x], table.columns, p).values.squeeze())
    contaminated = np.vstack([rows, np.tile(point, (copies, 1))])
    change = np.asarray(estimator(contaminated)) - estimator(rows)
    influence: Floats = change * (n + copies) / copies
    return influence
