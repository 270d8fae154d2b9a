"""Benchmarks of running time and peak memory."""

import functools
import statistics
import tracemalloc
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import peers
from harness import Array, draw_contaminated_table, print_header, print_row, time_call

import anomaly

type LabelledTable = tuple[str, Array]

SHAPES = [(100, 2), (100, 5), (500, 5), (500, 20), (1000, 10), (2000, 60)]
SHAPES += [(10_000, 10), (10_000, 30), (100_000, 10), (1_000_000, 5)]
REFERENCE_SHAPES = [(100, 2), (350, 7), (1000, 10), (500, 20), (10_000, 10)]
ONE_HOT_SIZES = [(300, 10), (600, 30)]  # The row count and the level count.
INCOMPLETE_SHAPES = [(100, 2), (500, 5), (1000, 10), (2000, 60), (10_000, 10)]
INCOMPLETE_SHAPES += [(100_000, 10), (100_000, 30), (300_000, 20), (1_000_000, 5)]
MIN_DURATION = 0.2  # Seconds for which each timed call is repeated.

# Above these row counts a peer is not run: it is far slower than robustbase's Fast-MCD.
MAX_ROW_COUNTS = {"scikit-learn": 100_000, "DetMCD": 20_000}


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """Return the minimum time of `function(*arguments)`, in seconds."""
    return time_call(functools.partial(function, *arguments), MIN_DURATION)[0]


def compare_fit_times(
    title: str,
    tables: Iterable[LabelledTable],
    subjects: dict[str, peers.Estimator] | None = None,
) -> None:
    """Print the time of `subjects` and of the peers on each table.

    `subjects` defaults to fit_mcd. The speedup is that of the first subject over the
    fastest peer.
    """
    subjects = subjects or {"fit_mcd": peers.fit_anomaly}
    first_subject = next(iter(subjects))
    estimators = subjects | peers.get_peers()
    title = f"{title}: time in ms (log-determinant of the raw subset)"
    print_header(title, "table", *estimators, f"speedup of {first_subject}")
    speedups = []
    for label, X in tables:
        entries = []
        times = {}
        for name, estimator in estimators.items():
            if len(X) > MAX_ROW_COUNTS.get(name, np.inf):
                entries.append("not run")
            elif fit := estimator([X], MIN_DURATION)[0]:
                times[name] = fit.seconds
                log_determinant = peers.compute_log_determinant(X, fit)
                entries.append(f"{fit.seconds * 1e3:.1f} ({log_determinant:.4f})")
            else:
                entries.append("failed")
        peer_times = [times[name] for name in times if name not in subjects]
        if peer_times:
            speedups.append(min(peer_times) / times[first_subject])
        entries.append(f"{speedups[-1]:.3g}" if peer_times else "no peer")
        print_row(f"{len(X):,} x {X.shape[1]} {label}".strip(), *entries)
    print_speedup_summary(first_subject, speedups)


def print_speedup_summary(name: str, speedups: list[float]) -> None:
    """Print the minimum and the geometric mean of `speedups`, unless it is empty."""
    if speedups:
        print(
            f"\n{name}: the minimum speedup is {min(speedups):.3g}, and the geometric "
            f"mean is {statistics.geometric_mean(speedups):.3g}."
        )


def generate_clustered_tables(
    rng: np.random.Generator, shapes: Iterable[tuple[int, int]]
) -> Iterator[LabelledTable]:
    """Yield a Gaussian table of each shape, with a cluster of 20% outliers."""
    for n, p in shapes:
        yield "", draw_contaminated_table(rng, n, p, 0.2)


def time_fit_mcd() -> None:
    """Time fit_mcd and the peers on tables of 100 to 1,000,000 rows."""
    rng = np.random.default_rng(0)
    compare_fit_times("fit_mcd, 20% outliers", generate_clustered_tables(rng, SHAPES))
    Z: Array = rng.normal(size=(10_000, 10))
    discrete = np.c_[Z[:, :4], Z[:, 4:7] > 0.5, (3.5 + Z[:, 7:]).round().clip(1, 5)]
    tables = [("log-normal", np.exp(Z)), ("discrete", discrete)]
    compare_fit_times("fit_mcd, non-Gaussian columns", tables)


def time_one_table() -> None:
    """Time one 50 x 2 table, as a smoke test of the benchmark."""
    tables = generate_clustered_tables(np.random.default_rng(0), [(50, 2)])
    compare_fit_times("fit_mcd, smoke test", tables)


def time_small_tables() -> None:
    """Time fit_mcd and the peers on tables of at most 100 rows."""
    shapes = [(12, 2), (20, 5), (45, 3), (100, 1)]
    tables = generate_clustered_tables(np.random.default_rng(0), shapes)
    compare_fit_times("fit_mcd, small tables", tables)


def time_reference() -> None:
    """Time fast_mcd and fit_mcd(textbook=True) against the peers."""
    rng = np.random.default_rng(0)
    compare_fit_times(
        "The 1999 algorithm, 20% outliers",
        generate_clustered_tables(rng, REFERENCE_SHAPES),
        {"fast_mcd": peers.fit_reference, "textbook=True": peers.fit_textbook},
    )
    compare_fit_times(
        "2 Gaussian columns and a one-hot encoded factor",
        generate_one_hot_tables(rng),
        {"textbook=True": peers.fit_textbook, "fit_mcd": peers.fit_anomaly},
    )


def generate_one_hot_tables(rng: np.random.Generator) -> Iterator[LabelledTable]:
    """Yield tables with indicator columns, on which most random starts are singular."""
    for n, level_count in ONE_HOT_SIZES:
        indicators = np.eye(level_count)[rng.integers(level_count, size=n)]
        yield f"({level_count} levels)", np.c_[rng.normal(size=(n, 2)), indicators]


def time_random_inputs() -> None:
    """Time fit_mcd and the peers on 7 distributions, with new shapes in each run."""
    seed = int(np.random.default_rng().integers(10**6))
    tables = generate_random_tables(np.random.default_rng(seed))
    compare_fit_times(f"fit_mcd, random shapes (seed {seed})", tables)


def generate_random_tables(rng: np.random.Generator) -> Iterator[LabelledTable]:
    """Yield 7 transformations of a Gaussian table, for each of 3 random shapes."""
    for _ in range(3):
        p = round(2 * 20 ** rng.random())
        n = round(max(100, 5 * p) * 100 ** rng.random())
        X = draw_contaminated_table(rng, n, p, 0)
        yield "Gaussian", X
        yield "Cauchy", X / abs(rng.normal(size=(n, 1)))
        yield "log-normal", np.exp(X / X.std(axis=0))
        yield "quantized", np.round(X / X.std(axis=0) * 1.5)
        yield "zero-inflated", np.c_[X[:, 1:], X[:, 0] * (rng.random(n) > 0.65)]
        yield "sum column", np.c_[X, X[:, 0] + X[:, 1]]
        yield "univariate", X[:, :1]


def time_api_calls() -> None:
    """Time fit_mle and score against EmpiricalCovariance, and the other methods."""
    if not peers.HAS_SKLEARN:
        print("\nThe calls benchmark requires scikit-learn.")
        return
    rng = np.random.default_rng(0)
    speedup_rows: list[dict[str, float]] = []
    for n in 1000, 30_000, 1_000_000:
        for p in 5, 20, 100:
            X = rng.normal(size=(n, p))
            speedups = measure_speedups(X)
            relative_times = measure_relative_times(rng, X)
            if not speedup_rows:
                print_header(
                    "Speedup over EmpiricalCovariance (first 6 columns), and time as a "
                    "multiple of the time of score (last 6 columns)",
                    *("table", *speedups, *relative_times),
                )
            speedup_rows.append(speedups)
            print_row(
                f"{n:,} x {p}",
                *(f"{speedup:.1f}" for speedup in speedups.values()),
                *(f"{ratio:.2f}" for ratio in relative_times.values()),
            )
    for name in speedup_rows[0]:
        print_speedup_summary(name, [speedups[name] for speedups in speedup_rows])


def measure_speedups(X: Array) -> dict[str, float]:
    """Return the speedup of each call on X over its EmpiricalCovariance equivalent."""
    import pandas as pd
    from sklearn.covariance import EmpiricalCovariance

    def measure_speedup(
        function: Callable[..., object], baseline: Callable[..., object], table: object
    ) -> float:
        return measure_seconds(baseline, table) / measure_seconds(function, table)

    frame = pd.DataFrame(X).add_prefix("x")
    fit = anomaly.fit_mle(X)
    frame_fit = anomaly.fit_mle(frame)
    peer = EmpiricalCovariance().fit(X)
    frame_peer = EmpiricalCovariance().fit(frame)
    fit_peer = EmpiricalCovariance().fit
    return {
        "fit_mle": measure_speedup(anomaly.fit_mle, fit_peer, X),
        "score": measure_speedup(fit.score, peer.mahalanobis, X),
        "frame fit_mle": measure_speedup(anomaly.fit_mle, fit_peer, frame),
        "frame score": measure_speedup(frame_fit.score, frame_peer.mahalanobis, frame),
        "one-row score": measure_speedup(fit.score, peer.mahalanobis, X[:1]),
        "one-row flag": measure_speedup(fit.flag, peer.mahalanobis, X[:1]),
    }


def measure_relative_times(rng: np.random.Generator, X: Array) -> dict[str, float]:
    """Return the time of each call on X, divided by the time of `score`."""
    fit = anomaly.fit_mle(X)
    X_incomplete = np.where(rng.random(X.shape) < 0.05, np.nan, X)
    times = {
        "flag": measure_seconds(fit.flag, X),
        "pvalue": measure_seconds(fit.pvalue, X),
        "explain": measure_seconds(fit.explain, X),
        "merge of halves": measure_seconds(anomaly.merge, *np.array_split(X, 2)),
        "score, 5% missing": measure_seconds(fit.score, X_incomplete),
        "explain, 5% missing": measure_seconds(fit.explain, X_incomplete),
    }
    score_seconds = measure_seconds(fit.score, X)
    return {name: seconds / score_seconds for name, seconds in times.items()}


def time_incomplete_tables() -> None:
    """Time the fits with missing values, and score with a sum column as well."""
    rng = np.random.default_rng(0)
    print_header(
        "Time in ms with 5% of the values missing at random / on the complete table "
        "(ratio), with 20% outliers",
        *("table", "fit_mcd", "fit_mle"),
    )
    for n, p in INCOMPLETE_SHAPES:
        X = draw_contaminated_table(rng, n, p, 0.2)
        X_incomplete = np.where(rng.random(X.shape) < 0.05, np.nan, X)
        entries = [
            format_ratio(measure_seconds(fit, X_incomplete), measure_seconds(fit, X))
            for fit in (anomaly.fit_mcd, anomaly.fit_mle)
        ]
        print_row(f"{n:,} x {p}", *entries)

    print_header(
        "Time in ms when the last column is the sum of the others / is independent "
        "(ratio), with 3% of the values missing",
        *("table", "score"),
    )
    X = rng.normal(size=(6000, 70))
    X_with_sum = np.c_[X[:, :-1], X[:, :-1].sum(axis=1)]
    is_missing = rng.random(X.shape) < 0.03
    times = [
        measure_seconds(anomaly.fit_mle(Y).score, np.where(is_missing, np.nan, Y))
        for Y in (X_with_sum, X)
    ]
    print_row("6,000 x 70", format_ratio(*times))


def format_ratio(seconds: float, baseline_seconds: float) -> str:
    """Format two times in milliseconds, and their ratio."""
    ratio = seconds / baseline_seconds
    return f"{seconds * 1e3:.2f} / {baseline_seconds * 1e3:.2f} ({ratio:.1f})"


def time_missing_value_scores() -> None:
    """Time score on incomplete rows against one linear solve per row."""
    rng = np.random.default_rng(0)
    missing_fractions = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
    print_header(
        "Speedup of score over one linear solve per row, by fraction of values missing",
        *("table", *(f"{fraction:.0%}" for fraction in missing_fractions)),
    )
    for n, p in (4000, 100), (20_000, 10), (500, 300):
        X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
        fit = anomaly.fit_mle(X)
        entries = []
        for fraction in missing_fractions:
            Y = np.where(rng.random(X.shape) < fraction, np.nan, X)
            baseline_seconds = measure_seconds(score_row_by_row, fit, Y)
            entries.append(f"{baseline_seconds / measure_seconds(fit.score, Y):.1f}")
        print_row(f"{n:,} x {p}", *entries)


def score_row_by_row(fit: anomaly.Gaussian, Y: Array) -> list[float]:
    """Return each row's score under the marginal of its observed columns."""
    scores = []
    for y in Y - fit.mean:
        is_observed = ~np.isnan(y)
        marginal_cov = fit.cov[np.ix_(is_observed, is_observed)]
        scores.append(y[is_observed] @ np.linalg.solve(marginal_cov, y[is_observed]))
    return scores


def time_collinear_columns() -> None:
    """Time fit_mle with a sum column or a constant column appended."""
    rng = np.random.default_rng(0)
    title = "Time of fit_mle with a column appended, divided by the time without it"
    print_header(title, "table", "sum column", "constant column")
    for n, p in (1000, 5), (30_000, 20), (10**6, 5), (10**6, 20), (200_000, 100):
        X: Array = rng.normal(size=(n, p))
        baseline_seconds = measure_seconds(anomaly.fit_mle, X)
        ratios = [
            measure_seconds(anomaly.fit_mle, np.c_[X, column]) / baseline_seconds
            for column in (X[:, 0] + X[:, 1], np.ones(n))
        ]
        print_row(f"{n:,} x {p}", *(f"{ratio:.1f}" for ratio in ratios))


def measure_scaling() -> None:
    """Measure time and peak memory, up to 10,000,000 rows or 1,000 columns."""
    rng = np.random.default_rng(0)
    print_header(
        "Time in seconds (peak additional memory, as a multiple of the input size)",
        *("table", "input size in MB", "fit_mcd", "outliers", "fit_mle", "score"),
    )
    shapes = [(10**5, 5), (10**6, 5), (10**7, 5), (10**6, 10)]
    shapes += [(3000, 300), (3000, 1000)]
    for n, p, has_ties in [*((n, p, False) for n, p in shapes), (10**7, 5, True)]:
        X = draw_contaminated_table(rng, n, p, 0.2)
        if has_ties:
            X[rng.random(n) < 0.6, 1] = 0
        score = anomaly.fit_mle(X).score
        entries = []
        for function in anomaly.fit_mcd, anomaly.outliers, anomaly.fit_mle, score:
            tracemalloc.start()
            seconds = time_call(functools.partial(function, X), 0)[0]
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            if seconds < 5:  # Tracing adds a significant overhead only to short calls.
                seconds = measure_seconds(function, X)
            entries.append(f"{seconds:.3f} ({peak_bytes / X.nbytes:.2f})")
        label = f"{n:,} x {p}" + (", one zero-inflated column" if has_ties else "")
        print_row(label, f"{X.nbytes / 1e6:.0f}", *entries)
