"""Tests of the reference implementation (Part I) and the practical API (Part II).

The tests use only public names, so they can verify a vendored copy or a port.

pytest -m reference            run the tests of Part I, which do not depend on Part II
ANOMALY_FILE=path/to/copy.py   test that file instead of the adjacent anomaly.py
ANOMALY_PROFILE=long           run 250 random examples per property instead of 20 fixed
ANOMALY_PROFILE=no_shrink      do not shrink failing examples

The contract for a port
-----------------------
A port must define fast_mcd(X, *, h=None, starts=500, rng=0).

    X     a float64 numpy array, which may be non-contiguous and must not be modified
    rng   an int with 0 <= rng < 2**31, which seeds the port's own generator. Equal
          seeds must give equal results, and different seeds different random starts.

It returns any object with these attributes, which may hold lists:

    raw, reweighted    each with mean, cov and n
    support, inliers   sorted zero-based row indices

Invalid input must be rejected explicitly: raise ValueError itself, with a message that
contains the word "finite" for a NaN or infinity, and otherwise names the parameter.
An incidental exception does not pass, nor does a subclass such as numpy's LinAlgError.

The chi-square distribution and quantile functions need a relative error of at most
1e-8. An error of 1e-7 in the first, or of 1e-6 in the second, fails the tests.

Tie-breaking is not binding on fast_mcd: it may keep any of the rows with equal scores,
and any of the subsets with equal determinants. It is binding on `nearest` (the lowest
index) and `least_variance_run` (the lowest window), if the port defines them.

Any other public name of Part I that the file defines is also tested. Tests of undefined
names are skipped, as are those that instrument the search through the `model` argument.

Some properties are statistical, so the long profile can fail by chance. A failure that
recurs with other examples indicates a bug.

Notation: X has n rows and p columns, a subset has h rows, and d is a score (a squared
Mahalanobis distance).
"""

import base64
import collections
import contextlib
import copy
import csv
import dataclasses
import datetime
import decimal
import doctest
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import pickle
import re
import shutil
import sqlite3
import subprocess
import sys
import tracemalloc
import types
import typing
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, sparse, stats

TEST_DIRECTORY = Path(__file__).parent
MODULE_PATH = Path(
    os.environ.get("ANOMALY_FILE", TEST_DIRECTORY / "anomaly.py")
).resolve()
sys.path.append(str(MODULE_PATH.parent))  # a wrapper may import sibling modules
spec = importlib.util.spec_from_file_location("anomaly_under_test", MODULE_PATH)
anomaly = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(anomaly)

# A copy that is truncated at Part II does not define these.
fit_mle = getattr(anomaly, "fit_mle", None)
fit_mcd = getattr(anomaly, "fit_mcd", None)
outliers = getattr(anomaly, "outliers", None)

COMMON_SETTINGS = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=20, derandomize=True, **COMMON_SETTINGS)
settings.register_profile(
    "long", max_examples=250, derandomize=False, **COMMON_SETTINGS
)
settings.register_profile(
    "no_shrink", settings.get_profile("quick"), phases=[Phase.generate]
)
settings.load_profile(os.environ.get("ANOMALY_PROFILE", "quick"))
reduced_examples = settings(max_examples=settings().max_examples // 5)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
reference = pytest.mark.reference
parametrize_fit_function = pytest.mark.parametrize("fit_function", [fit_mle, fit_mcd])
parametrize_textbook = pytest.mark.parametrize("textbook", [False, True])

IS_PROJECT_MODULE = TEST_DIRECTORY.resolve() / "anomaly.py" == MODULE_PATH
FAST_MCD_PARAMETERS = inspect.signature(
    getattr(anomaly, "fast_mcd", lambda: None)
).parameters


def make_reference_marks(*names):
    """Return marks for a reference test, to be skipped if a port lacks any name."""
    missing_names = [
        name
        for name in names
        if not hasattr(anomaly, name) and name not in FAST_MCD_PARAMETERS
    ]
    should_skip = bool(missing_names) and not IS_PROJECT_MODULE
    return [
        reference,
        pytest.mark.skipif(should_skip, reason=f"no {', '.join(missing_names)}"),
    ]


def requires_names(*names):
    """Return a decorator for a reference test that uses these names."""
    reference_mark, skip_mark = make_reference_marks(*names)
    return lambda test: reference_mark(skip_mark(test))


def parametrize_names(*names):
    """Return a decorator that runs a reference test once per name, as `name`."""
    cases = [pytest.param(name, marks=make_reference_marks(name)) for name in names]
    return pytest.mark.parametrize("name", cases)


requires_model_argument = requires_names("Normal", "model")


# --------------------------------------------------------------------------------------
# Published data and saved models
# --------------------------------------------------------------------------------------


def parse_table(text):
    return np.array([row.split(",") for row in text.split()], dtype=float)


# Brownlee (1965)
STACKLOSS = parse_table("""
80,27,89 80,27,88 75,25,90 62,24,87 62,22,87 62,23,87 62,24,93 62,24,93 58,23,87
58,18,80 58,18,89 58,17,88 58,18,82 58,19,93 50,18,89 50,18,86 50,19,72 50,19,79
50,20,80 56,20,82 70,20,91
""")
# Draper and Smith (1966), as contaminated by Rousseeuw and Leroy (1987)
WOOD = parse_table("""
0.573,0.1059,0.465,0.538,0.841 0.651,0.1356,0.527,0.545,0.887
0.606,0.1273,0.494,0.521,0.92 0.437,0.1591,0.446,0.423,0.992
0.547,0.1135,0.531,0.519,0.915 0.444,0.1628,0.429,0.411,0.984
0.489,0.1231,0.562,0.455,0.824 0.413,0.1673,0.418,0.43,0.978
0.536,0.1182,0.592,0.464,0.854 0.685,0.1564,0.631,0.564,0.914
0.664,0.1588,0.506,0.481,0.867 0.703,0.1335,0.519,0.484,0.812
0.653,0.1395,0.625,0.519,0.892 0.586,0.1114,0.505,0.565,0.889
0.534,0.1143,0.521,0.57,0.889 0.523,0.132,0.505,0.612,0.919
0.58,0.1249,0.546,0.608,0.954 0.448,0.1028,0.522,0.534,0.918
0.417,0.1687,0.405,0.415,0.981 0.528,0.1057,0.424,0.566,0.909
""")
# Hawkins, Bradu and Kass (1984). The first 14 rows are outliers.
HBK = parse_table("""
10.1,19.6,28.3 9.5,20.5,28.9 10.7,20.2,31 9.9,21.5,31.7 10.3,21.1,31.1 10.8,20.4,29.2
10.5,20.9,29.1 9.9,19.6,28.8 9.7,20.7,31 9.3,19.7,30.3 11,24,35 12,23,37 12,26,34
11,34,34 3.4,2.9,2.1 3.1,2.2,0.3 0,1.6,0.2 2.3,1.6,2 0.8,2.9,1.6 3.1,3.4,2.2 2.6,2.2,1.9
0.4,3.2,1.9 2,2.3,0.8 1.3,2.3,0.5 1,0,0.4 0.9,3.3,2.5 3.3,2.5,2.9 1.8,0.8,2 1.2,0.9,0.8
1.2,0.7,3.4 3.1,1.4,1 0.5,2.4,0.3 1.5,3.1,1.5 0.4,0,0.7 3.1,2.4,3 1.1,2.2,2.7 0.1,3,2.6
1.5,1.2,0.2 2.1,0,1.2 0.5,2,1.2 3.4,1.6,2.9 0.3,1,2.7 0.1,3.3,0.9 1.8,0.5,3.2
1.9,0.1,0.6 1.8,0.5,3 3,0.1,0.8 3.1,1.6,3 3.1,2.5,1.9 2.1,2.8,2.9 2.3,1.5,0.4
3.3,0.6,1.2 0.3,0.4,3.3 1.1,3,0.3 0.5,2.4,0.9 1.8,3.2,0.9 1.8,0.7,0.7 2.4,3.4,1.5
1.6,2.1,3 0.3,1.5,3.3 0.4,3.4,3 0.9,0.1,0.3 1.1,2.7,0.2 2.8,3,2.9 2,0.7,2.7 0.2,1.8,0.8
1.6,2,1.2 0.1,0,1.1 2,0.6,0.3 1,2.2,2.9 2.2,2.5,2.3 0.6,2,1.5 0.3,1.7,2.2 0,2.2,1.6
0.3,0.4,2.6
""")
# Fisher (1936)
SETOSA = parse_table("""
5.1,3.5,1.4,0.2 4.9,3,1.4,0.2 4.7,3.2,1.3,0.2 4.6,3.1,1.5,0.2 5,3.6,1.4,0.2
5.4,3.9,1.7,0.4 4.6,3.4,1.4,0.3 5,3.4,1.5,0.2 4.4,2.9,1.4,0.2 4.9,3.1,1.5,0.1
5.4,3.7,1.5,0.2 4.8,3.4,1.6,0.2 4.8,3,1.4,0.1 4.3,3,1.1,0.1 5.8,4,1.2,0.2
5.7,4.4,1.5,0.4 5.4,3.9,1.3,0.4 5.1,3.5,1.4,0.3 5.7,3.8,1.7,0.3 5.1,3.8,1.5,0.3
5.4,3.4,1.7,0.2 5.1,3.7,1.5,0.4 4.6,3.6,1,0.2 5.1,3.3,1.7,0.5 4.8,3.4,1.9,0.2
5,3,1.6,0.2 5,3.4,1.6,0.4 5.2,3.5,1.5,0.2 5.2,3.4,1.4,0.2 4.7,3.2,1.6,0.2
4.8,3.1,1.6,0.2 5.4,3.4,1.5,0.4 5.2,4.1,1.5,0.1 5.5,4.2,1.4,0.2 4.9,3.1,1.5,0.2
5,3.2,1.2,0.2 5.5,3.5,1.3,0.2 4.9,3.6,1.4,0.1 4.4,3,1.3,0.2 5.1,3.4,1.5,0.2
5,3.5,1.3,0.3 4.5,2.3,1.3,0.3 4.4,3.2,1.3,0.2 5,3.5,1.6,0.6 5.1,3.8,1.9,0.4
4.8,3,1.4,0.3 5.1,3.8,1.6,0.2 4.6,3.2,1.4,0.2 5.3,3.7,1.5,0.2 5,3.3,1.4,0.2
""")
# Snedecor and Cochran (1967): inorganic and organic phosphorus in soil
PHOSPHOR = parse_table("""
0.4,53 0.4,23 3.1,19 0.6,34 4.7,24 1.7,65 9.4,44 10.1,31 11.6,29 12.6,58 10.9,37 23.1,46
23.1,50 21.6,44 23.1,56 1.9,36 26.8,58 29.9,51
""")

# The lowest log-determinants, with divisor h, that robustbase 0.99.7 finds. Exhaustive
# enumeration confirms that those of stackloss and wood are the global minima.
BEST_KNOWN_LOG_DETS = [(STACKLOSS, 5.211547), (WOOD, -36.670308), (HBK, -1.125785)]

# Never edit these saved models: every release must load them.
FORMAT_1 = """{"format": 1, "method": "mcd", "n": 42, "columns": ["a", "b", "total"],
"mean": [1.0, 2.0, 3.0],
"factor": [[2.0, 1.0, 3.0], [0.0, 0.5, 0.5], [0.0, 0.0, 0.0]]}"""
FORMAT_2 = """{"format": 2, "method": "mcd", "n": 42, "columns": [0, 7],
"mean": [1.0, 2.0], "factor": [[2.0, 1.0], [0.0, 0.5]], "tail": [3.0, 2.0]}"""
FORMAT_3 = """{"format": 3, "method": "mle", "n": 80, "columns": ["a", "b"],
"mean": [1.0, 2.0], "factor": [[2.0, 1.0], [0.0, 0.5]], "tail": null,
"observed_fraction": [0.5, 1.0]}"""
FORMAT_1_PICKLE = """
eNprYJl6lokBDHrYE/PycxNzKqf0MPs6u0yZPEWjRzSvNLegUi85vyhVL7c0pyQzsagoEaiAJ74oNTk/r7ikqDS5
BKiyhxWscEoPe14KRMnkKd4MrVOcGZOmtE8JmqLhzejN1Dolg62HNaWksiAVpIUpzWJKZwdElrmH0WaKn5+f138g
ABPeDCVTkjqdBSBu43EwBoHN3A5TgMIZrBkcINMzuOBmezO1TckQ6nRWsPhyaNEch1/2rx4atFw6/smeAQq4bmX8
j9H9bg/S783Rw5g4pQfotjagX3OTU6ZkMPRwuCeWFhdnJuaBPI7Fhlaw+QJhoSDA7rAKDHgIuudsr9gWf7H/9oIG
ZSkXD7E6wNzj9CH52c70jxD3sGXI9zAXJZYDOUFTME1jA3L4e5gykcIrQxhbaBnATGeE0tCoZWCG0qxQmh1KY3c9
J8S+JEPk+KnBGj+cjGDAwMgIMgrsfCU8oVckc7xQ5rikw1fP+V885zMQDL2rSk/WSr5ScGBnn66emsx7AOY/meo7
r9fbMIL1e3NmyGbIgWMyJxUcgm1T9AAOo/xz
"""
FORMAT_2_PICKLE = """
eNqFk01oE0EUx3fzHUkVP1pTwbYXa2ttag7SCpEJREzbxRx68dJSNsmGWdmPsDtrDFooQlpX9tSOFjyJ1kMrePHa
kyh4qF4KvQhKQaL2pIJaRaizyWvNIdYHM7/dmTfz5v3fzLTvzkUfVzMnXLC0HNF1xaROsCgaRBYVOs++RU1XRaVM
He+l1AU2UqFjtAf7e6doj+NTJVGjTqtmqcVyLKcbUky1FLbUMES2IjJpSDldM4lh5Yi7mb/myDbV8nWXeSpwFZri
s3TW3VbgBW+F4hbHnyflouQu8RSGqH2rPut1+ATNZDKj28xqncARmrVT0SfVki+68QWJ8tXfq/1fUbCnNG0EPUnK
pp1AQWSZGRRH8AE3HD64G0zwzlDcbqeGMwPVH/nrn9DE+s13o3MP0NPxt4/sxU3EgU2uvbJH3lTRBJD7h9UC8hoV
Bp1gTlcsVWN68iJrWZY+0QlTdZY6AVUiWM8zUdUc631ElBWaRt+XjSny8HwabQ2lL3eZ8RnmYIglij3Y64TSomWa
MhN8pwhxtwg43CSvSi2r6Mrt54+HVzbRQuiKff/uR7Q8snCPLP1E7ilxx156DCeT31ItVTT3OmAvXVtHL9c2xlcX
P+/mXXi2/eHXi/dIAu6lBz4hdOJufAr34QHcn7EybKx3jN0C0yoWdYM0KUwn+2lzPHJD7fGxZpXf4iEQ3GPODwwA
Q8AwcB8wAmwB7gceAh4GHgG2AtuAR4HtwOPADmAnsAvYDTwJ7AX2AU8DY8AzwLPAQeC5xosWlDVFlgyziYKJuoLZ
eOPrudH09ST4v8a5jeP/bxxf93LPsVPR2B+sWjnG
"""
FORMAT_3_PICKLE = """
eNqFkk1oE0EUx5PdJjFW7MZEAtHUFntIrAYsKC0oe4hQdOuCVU+CcZPsdhb2I8zuGgIKoZBUYW5OUXtQiqgXD15E
vBjUqz1oD+pBT0X8aCEechLUyXS2VA36DvMbhnmf/1cPzT/lA9RQVPOskmvbhoNRpKJAV1cMfI3cFcs2FaOGEX8y
f4y8NPA0zoBQ9jLOoD5TVSyM4pZnVmq5QsmGao7cVaiXMOovaNA2i56mqZD4ZfJC/fTiwuN31daTCxNLMr8sYhSi
noRlt1ZRu/k4bRxfvTLXTSLxKHgEy7J84icxekgBFxclroFRMI9d8gmFNYWUDTHYlskPHSrsWx6ZXRMfTJ06dwu+
FgPMOsKj5L3DX0QM4hIncU0MktQ5aGEpjSIl2/BMy8EyCpuqC+wyadYskbPPVXSDPMfsoqPCi2qZtETS6bZF8wkL
N7v2WVx62bXV9fgNPzoPlSoGHODRlknFcxydzMqf32h3fiBKo9wYm3mYuP68NX1+/4HQ2Q+/RwEp2tmbxaM7X73o
iP0Tw53qp/ZGZ4lns1Ot9ts/OwN7JAEMyWAYZMFeGYxMiu31/55MBpglxUUcr1KxoUsbqXMsHNuGQIgxzBhl3Mq4
nXGAUWCMMe5gjDMmGVOMuxnTjBgIiNM3KQ8SPXQXNkYb0S1DV6FDqx8MBP9lNHbx4OatutRrqwb96P6MiHSjf6tV
VM98X2u+Fzsglp5ZudNTrfn6eGbX3R9i6v7Hgdsrqy1fra+N5NzY8W891BqkapG1M1RMFfv/fvllNnHuFwXaQkc=
"""

# --------------------------------------------------------------------------------------
# Data generators
# --------------------------------------------------------------------------------------


def draw_gaussian(row_count, column_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def draw_linear_map(rng, p, condition_number):
    """Return a random p x p matrix with the given condition number."""
    left, right = np.linalg.qr(rng.normal(size=(2, p, p)))[0]
    return left * np.geomspace(1, 1 / condition_number, p) @ right


def draw_contaminated(rng, n, p, outlier_fraction, shift_in_radii):
    """Return Gaussian rows with a leading shifted cluster, and the cluster's size.

    The shift is in units of the radius of the 99% ellipsoid. A random linear map is
    then applied to all rows.
    """
    X = rng.normal(size=(n, p))
    outlier_count = int(outlier_fraction * n)
    X[:outlier_count, 0] += shift_in_radii * stats.chi2.isf(0.01, p) ** 0.5
    return X @ draw_linear_map(rng, p, 10), outlier_count


def draw_with_skewed_column(rng, outlier_fraction, shift_in_radii):
    X, outlier_count = draw_contaminated(rng, 1500, 3, outlier_fraction, shift_in_radii)
    return np.c_[X, rng.exponential(size=1500)], outlier_count


def draw_with_element(value):
    """Return a 20 x 3 Gaussian table in which one element is `value`."""
    X = draw_gaussian(20, 3)
    X[5, 1] = value
    return X


REDUNDANT_COLUMN_KINDS = ["constant", "duplicate", "sum", "binary"]


def draw_with_redundant_column(kind):
    """Return 200 rows, all or most on a hyperplane. The first 40 are outliers."""
    B = (1024 * draw_gaussian(200, 3)).round() / 1024
    B[:40] += 6
    B[0, 2] = 1e4
    columns = np.full(200, 7), B[:, 0], B[:, 0] + B[:, 1], np.arange(200) % 5 == 0
    return np.c_[B, columns[REDUNDANT_COLUMN_KINDS.index(kind)]]


def draw_row_indices(rng, n, count):
    """Return `count` of n row indices: leading, periodic or random."""
    choices = (
        np.arange(count),
        np.arange(count) * (n // count),
        rng.permutation(n)[:count],
    )
    return choices[rng.integers(3)]


def make_gaussian_spiral(n):
    """Return n points on a golden-angle spiral, with the radii of bivariate N(0, I)."""
    i = np.arange(n) + 0.5
    radii = np.sqrt(-2 * np.log(i / n))
    angles = np.pi * (3 - np.sqrt(5)) * i
    return radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]


def mask_at_random(X, rng, missing_fraction):
    """Return a copy of X with elements set to NaN completely at random."""
    return np.where(rng.random(X.shape) < missing_fraction, np.nan, X)


def draw_with_ignorable_missingness(kind):
    """Return an incomplete table that has enough observed values for a fit."""
    match kind:
        case "missing at random":
            X = mask_at_random(draw_gaussian(5000, 20), np.random.default_rng(0), 0.1)
        case "all-NaN rows":
            X = np.r_[draw_gaussian(10, 3), np.full((90, 3), np.nan)]
        case "incomplete outliers":
            X = draw_gaussian(1000, 3)
            X[:200] = [np.nan, 50, 50]
        case "one rare row":
            X = np.c_[draw_gaussian(30, 2), np.zeros(30)]
            X[0] = [np.nan, 0, 1]
    return X


def mask_cyclically(X, incomplete_count):
    """Return a copy of X whose leading rows lack one value, in each column in turn."""
    Y = X.copy()
    rows = np.arange(incomplete_count)
    Y[rows, rows % X.shape[1]] = np.nan
    return Y


def draw_correlated(rng, n, p):
    """Return Gaussian rows with unit variances and correlations of 0.5."""
    return (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) / math.sqrt(2)


CONSTRAINT_KINDS = ["continuous sum", "integer sum", "one-hot"]


def draw_with_constraint(kind, rng, n):
    """Return n rows of 5 columns, of which the last 3 satisfy one linear constraint."""
    match kind:
        case "continuous sum":
            constrained = make_sum_columns(*rng.normal(size=(2, n)))
        case "integer sum":
            constrained = make_sum_columns(*rng.poisson(4, (2, n)))
        case "one-hot":
            constrained = draw_one_hot(rng, n, 3)
    return np.c_[rng.normal(size=(n, 2)), constrained]


def draw_with_group_effect(rng, n, group_fraction, effect):
    """Return a binary column, and a Gaussian one that it shifts by `effect` sd."""
    is_member = rng.permutation(n) < group_fraction * n
    return np.c_[is_member, rng.normal(size=n) + effect * is_member]


def make_sum_columns(a, b):
    return np.c_[a, b, a + b]


def zero_inflate(rng, values, nonzero_fraction):
    """Keep `values` in a random fraction of the rows, and set the others to 0."""
    n = len(values)
    return values * (rng.permutation(n) < n * nonzero_fraction)


def draw_sparse_exponential(rng, n, zero_fraction):
    """Return n exponential values, each set to 0 with probability `zero_fraction`."""
    return rng.exponential(size=n) * (rng.random(n) > zero_fraction)


def draw_zero_inflated_sum(rng, n):
    """Return a Gaussian column, a zero-inflated one and their sum, in random order."""
    summand = zero_inflate(rng, rng.gamma(6, 1, n), rng.uniform(0.1, 0.9))
    return rng.permutation(make_sum_columns(rng.normal(20, 4, n), summand), axis=1)


def draw_with_duplicates(rng, n, p, duplicate_count):
    """Return n Gaussian rows, of which the last `duplicate_count` are set to 0."""
    return np.r_[
        rng.normal(size=(n - duplicate_count, p)), np.zeros((duplicate_count, p))
    ]


def draw_one_hot(rng, n, level_count):
    """Return one-hot rows whose level probabilities follow Zipf's law."""
    weights = 1 / np.arange(1, level_count + 1)
    return rng.multinomial(1, weights / weights.sum(), n)


# Uncontaminated columns of each kind, as a function of a generator, the row count and a
# standard Gaussian column z. Kinds that transform z inherit its correlations.
COLUMN_KINDS = {
    # Continuous
    "Gaussian": lambda rng, n, z: z,
    "exponential": lambda rng, n, z: rng.exponential(size=n),
    "log-normal": lambda rng, n, z: np.exp(z),
    "5 log-normal columns": lambda rng, n, z: rng.lognormal(size=(n, 5)),
    "multivariate t(3)": lambda rng, n, z: (
        rng.normal(size=(n, 5)) / np.sqrt(rng.chisquare(3, (n, 1)))
    ),
    # Quantized
    "constant": lambda rng, n, z: np.full(n, 7.0),
    "rounded": lambda rng, n, z: (2 * z).round(),
    "rounded at a random scale": lambda rng, n, z: (z * rng.choice([1, 3, 10])).round(),
    "5 rounded correlated columns": lambda rng, n, z: rng.normal(
        2 * z, 0.2, (5, n)
    ).T.round(),
    "Likert item": lambda rng, n, z: (3.5 + z).round().clip(1, 5),
    "10 Likert items": lambda rng, n, z: (
        rng.normal(4.5 + 0.7 * z, 0.7, (10, n)).T.round().clip(1, 5)
    ),
    "Poisson(2)": lambda rng, n, z: rng.poisson(2, n),
    "Poisson(0.1)": lambda rng, n, z: rng.poisson(0.1, n),
    "4 Poisson(0.3) columns": lambda rng, n, z: rng.poisson(0.3, (n, 4)),
    # Binary and one-hot
    "binary, 2% ones": lambda rng, n, z: rng.random(n) < 0.02,
    "binary, 10% ones": lambda rng, n, z: rng.permutation(n) < 0.1 * n,
    "binary, 30% ones": lambda rng, n, z: rng.permutation(n) < 0.3 * n,
    "binary, 50% ones": lambda rng, n, z: rng.random(n) < 0.5,
    "binary, thresholded": lambda rng, n, z: z > np.quantile(z, rng.uniform(0.5, 0.96)),
    "binary, 3 imputed values": lambda rng, n, z: np.r_[
        0.3, 0.301, 0.302, rng.random(n - 3) < 0.3
    ],
    "binary and a shifted column": lambda rng, n, z: draw_with_group_effect(
        rng, n, rng.uniform(0.1, 0.5), rng.uniform(-8, 8)
    ),
    "3 binary columns, 5% ones": lambda rng, n, z: rng.random((n, 3)) < 0.05,
    "one-hot": lambda rng, n, z: draw_one_hot(rng, n, rng.integers(3, 8)),
    "2 Gaussians and one-hot": lambda rng, n, z: np.c_[
        rng.normal(size=(n, 2)), rng.multinomial(1, [0.7, 0.2, 0.1], n)
    ],
    # Zero-inflated
    "exponential, 30% zeros": lambda rng, n, z: draw_sparse_exponential(rng, n, 0.3),
    "exponential, 50% zeros": lambda rng, n, z: draw_sparse_exponential(rng, n, 0.5),
    "exponential, 70% zeros": lambda rng, n, z: zero_inflate(
        rng, rng.exponential(size=n), 0.3
    ),
    "exponential, 90% zeros": lambda rng, n, z: draw_sparse_exponential(rng, n, 0.9),
    "65% zeros and 3 Gaussians": lambda rng, n, z: np.c_[
        draw_sparse_exponential(rng, n, 0.65), rng.normal(size=(n, 3))
    ],
    "Gaussian, 40% zeros": lambda rng, n, z: z * (rng.random(n) > 0.4),
    "half-normal with zeros": lambda rng, n, z: zero_inflate(
        rng, abs(z), rng.uniform(0.1, 0.7)
    ),
    "N(10, 4) with zeros": lambda rng, n, z: zero_inflate(
        rng, 10 + 2 * z, rng.uniform(0.1, 0.65)
    ),
    "N(10, 4), 60% zeros": lambda rng, n, z: zero_inflate(rng, 10 + 2 * z, 0.4),
    "N(10, 4), 90% zeros": lambda rng, n, z: zero_inflate(rng, 10 + 2 * z, 0.1),
    "log1p with zeros": lambda rng, n, z: np.log1p(
        zero_inflate(rng, np.exp(4 + z), rng.uniform(0.2, 0.7))
    ),
    # Duplicate rows
    "25% duplicate rows": lambda rng, n, z: draw_with_duplicates(rng, n, 10, n // 4),
    "60% duplicate rows": lambda rng, n, z: draw_with_duplicates(rng, n, 3, 3 * n // 5),
    # Two summands and their sum
    "sum with zeros": lambda rng, n, z: draw_zero_inflated_sum(rng, n),
    "Gaussian and sum with zeros": lambda rng, n, z: np.c_[
        z, make_sum_columns(rng.normal(size=n), draw_sparse_exponential(rng, n, 0.65))
    ],
    "rounded sum": lambda rng, n, z: make_sum_columns(
        *rng.normal(100, 15, (2, n))
    ).round(),
    "Gaussian and float32 sum": lambda rng, n, z: np.c_[
        z, make_sum_columns(*rng.normal(size=(2, n)).astype(np.float32))
    ].astype(np.float32),
}

# A selection of kinds that give one column each.
UNIVARIATE_KINDS = [
    "Gaussian",
    "exponential",
    "log-normal",
    "rounded",
    "Poisson(2)",
    "binary, 30% ones",
    "binary, 10% ones",
    "exponential, 70% zeros",
]


def draw_columns(kind, rng, n):
    """Return n rows of the kind that COLUMN_KINDS names, as a 2-D float64 array."""
    columns = COLUMN_KINDS[kind](rng, n, rng.normal(size=n))
    return np.reshape(columns, (n, -1)).astype(float)


CONTAMINATION_PATTERNS = {
    "point mass": lambda rng, count, magnitude: np.full(count, magnitude),
    "scattered": lambda rng, count, magnitude: magnitude * rng.normal(size=count),
    "cluster": lambda rng, count, magnitude: (
        magnitude * (1 + 1e-3 * rng.normal(size=count))
    ),
    "geometric": lambda rng, count, magnitude: np.geomspace(2, magnitude, count),
    "alternating geometric": lambda rng, count, magnitude: (
        np.geomspace(2, magnitude, count) * (-1) ** np.r_[:count]
    ),
}


def make_numeric_representations(X):
    """Return X, whose values are integers in [0, 255], as a list and in 4 dtypes."""
    return [
        X.tolist(),
        *(X.astype(dtype) for dtype in (np.uint8, np.uint16, int, np.float32)),
    ]


def make_records(columns):
    return [
        dict(zip(columns, row, strict=True))
        for row in np.transpose([*columns.values()])
    ]


def make_namedtuples(columns):
    row_type = collections.namedtuple("Row", columns)
    return [row_type(**record) for record in make_records(columns)]


def make_sqlite_rows(columns):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        query = "SELECT " + ", ".join(f"? AS {name}" for name in columns)
        rows = np.transpose([*columns.values()]).tolist()
        return [database.execute(query, row).fetchone() for row in rows]


# --------------------------------------------------------------------------------------
# Hypothesis strategies
# --------------------------------------------------------------------------------------

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@st.composite
def tables(
    draw,
    row_range=(12, 150),
    column_range=(1, 6),
    outlier_fractions=(0, 0.1, 0.3),
    scaled=True,
):
    """Generate tables that vary in shape, contamination, conditioning and scale."""
    rng = draw(rngs)
    p = draw(st.integers(*column_range))
    n = draw(st.integers(max(row_range[0], p + 4), row_range[1]))
    X, _ = draw_contaminated(
        rng, n, p, draw(st.sampled_from(outlier_fractions)), draw(st.floats(1, 30))
    )
    if scaled:
        X = X @ draw_linear_map(rng, p, draw(st.sampled_from([1, 30])))
        X = (X + rng.normal(size=p)) * 10.0 ** rng.uniform(-3, 3, p)
    return X


unscaled_tables = tables(
    row_range=(60, 300), column_range=(1, 5), outlier_fractions=(0, 0.1), scaled=False
)
gaussian_tables = tables(
    row_range=(100, 900), column_range=(2, 5), outlier_fractions=(0,), scaled=False
)


@st.composite
def tables_with_subsets(draw):
    X = draw(tables())
    h = draw(st.integers(X.shape[1] + 2, len(X)))
    return X, draw(rngs).permutation(len(X))[:h]


@st.composite
def uncontaminated_tables(draw, min_rows_per_column, max_column_count=40):
    """Generate outlier-free tables of mixed columns. Column 0 is N(0, 1)."""
    rng = draw(rngs)
    p = round(max_column_count ** rng.random())
    rows_per_column = min_rows_per_column * (1 + 200 ** rng.random() / 10) - 0.2
    n = max(round(p * rows_per_column), p + 8, round(20 * min_rows_per_column))
    Z = rng.normal(size=(p, n)) + rng.choice([0, 0.7]) * rng.normal(size=n)
    Z /= Z.std(axis=1, keepdims=True)
    candidates = [
        "Gaussian",
        "rounded at a random scale",
        "Likert item",
        "binary, thresholded",
        "binary and a shifted column",
        "half-normal with zeros",
        "N(10, 4) with zeros",
        "one-hot",
        "sum with zeros",
        "constant",
    ]
    kinds = draw(st.lists(st.sampled_from(candidates), min_size=1, max_size=4))
    # Limit the non-Gaussian columns, so that each level has enough rows.
    non_gaussian_end = min(p, 1 + n // 40)
    columns = [
        COLUMN_KINDS[rng.choice(kinds)](rng, n, z) for z in Z[1:non_gaussian_end]
    ]
    X = np.column_stack([Z[0], *columns, *Z[non_gaussian_end:]])
    if n > 20 * X.shape[1] and draw(st.booleans()):
        is_duplicate = rng.random(n) < rng.uniform(0.1, 0.5)
        X[is_duplicate] = X[np.argmin(abs(Z).max(axis=0))]
    return X


@st.composite
def incomplete_tables(draw):
    """Generate Gaussian tables with values missing at random, given column 0."""
    rng = draw(rngs)
    p = draw(st.integers(2, 5))
    X = draw_correlated(rng, draw(st.integers(20 * p, 30 * p)), p)
    Y = mask_at_random(X, rng, draw(st.sampled_from([0.05, 0.2])))
    if draw(st.booleans()):
        Y[:, 0] = X[:, 0]
        Y[X[:, 0] > 0.5, 1] = np.nan
    return (Y + rng.normal(size=p)) * 10.0 ** rng.uniform(-1, 1, p)


@st.composite
def degenerate_tables(draw):
    """Generate tables with offsets, ties, collinearity, NaNs and extreme values."""
    rng = draw(rngs)
    n = draw(st.sampled_from([12, 20, 40, 100, 400, 2500]))
    kinds = st.sampled_from([*UNIVARIATE_KINDS, "constant", "sum", "duplicate"])
    columns = [rng.normal(size=n)]
    for kind in draw(st.lists(kinds, max_size=7)):
        a, b = rng.choice(columns, 2)
        if kind in COLUMN_KINDS:
            columns.append(draw_columns(kind, rng, n).ravel())
        else:
            columns.append({"sum": a + b, "duplicate": a}[kind])
    p = len(columns)
    X = np.transpose(columns) + rng.choice([0, 0, 0, 1e6, 1e13], p)
    X *= rng.choice([1, 1, 1e-8, 1e9, 1e-150, 1e150], p)
    if draw(st.booleans()):
        outlier_count = int(n * rng.uniform(0, 0.45))
        X[:outlier_count, rng.random(p) < 0.5] = rng.choice([-9999, 0, 1e20, 1e300])
    for _ in range(draw(st.integers(0, 2))):
        X[rng.integers(n), rng.integers(p)] = 10 ** rng.uniform(-300, 300)
    return mask_at_random(X, rng, draw(st.sampled_from([0, 0, 0.01, 0.1])))


# --------------------------------------------------------------------------------------
# Oracles: direct implementations of the definitions
# --------------------------------------------------------------------------------------


def compute_default_h(X):
    n, p = X.shape
    return (n + p + 1) // 2


def compute_moments(X):
    return X.mean(axis=0), np.atleast_2d(np.cov(X.T, bias=True))


def compute_naive_scores(X, Y):
    """Return the squared Mahalanobis distances of Y under the MLE of X."""
    R = np.linalg.qr(X - X.mean(axis=0), mode="r")
    return len(X) * (np.linalg.solve(R.T, (Y - X.mean(axis=0)).T) ** 2).sum(axis=0)


def compute_log_det(X):
    R = np.linalg.qr(X - X.mean(axis=0), mode="r")
    return np.log(R.diagonal() ** 2 / len(X)).sum()


def apply_naive_c_step(X, subset):
    distances = compute_naive_scores(X[subset], X)
    return np.sort(np.argsort(distances, kind="stable")[: len(subset)])


def iterate_c_steps(X, subset):
    """Return the sequence of subsets from `subset` to a C-step fixed point."""
    subsets = [np.sort(subset)]
    while not np.array_equal(apply_naive_c_step(X, subsets[-1]), subsets[-1]):
        subsets.append(apply_naive_c_step(X, subsets[-1]))
    return subsets


def find_exact_mcd(X, h):
    """Return the h-subset of minimum determinant, by exhaustive enumeration."""
    subsets = np.array(list(itertools.combinations(range(len(X)), h)))
    centred = X[subsets] - X[subsets].mean(axis=1, keepdims=True)
    volumes = np.linalg.svd(centred, compute_uv=False).prod(axis=1)
    return subsets[volumes.argmin()]


def search_min_log_det(X, start_count, rng):
    """Return the lowest log-determinant of random starts iterated to convergence."""
    n, p = X.shape
    log_dets = []
    for _ in range(start_count):
        d = compute_naive_scores(X[rng.choice(n, p + 1, replace=False)], X)
        subsets = iterate_c_steps(X, np.argsort(d)[: compute_default_h(X)])
        log_dets.append(compute_log_det(X[subsets[-1]]))
    return min(log_dets)


def integrate_consistency_factor(p, fraction):
    """Return p / E[d | d <= its `fraction` quantile], for d ~ chi-square(p)."""
    quantile = stats.chi2.ppf(fraction, p)
    return p / stats.chi2.expect(args=(p,), ub=quantile, conditional=True)


def fit_raw_mcd_from_mle(X, fraction):
    """Return the raw MCD of nearly Gaussian rows, as its mean stacked on its cov."""
    h = round(fraction * len(X))
    start = np.argsort(compute_naive_scores(X, X))[:h]
    mean, cov = compute_moments(X[iterate_c_steps(X, start)[-1]])
    return np.vstack([mean, cov * integrate_consistency_factor(X.shape[1], fraction)])


def compute_conditional_moments(mean, cov, row):
    """Return the mean, (p,), and the cov, (p, p), given the row's observed values."""
    observed = ~np.isnan(row)
    inverse = np.linalg.pinv(cov[np.ix_(observed, observed)], rtol=1e-10)
    slopes = cov[:, observed] @ inverse
    return mean + slopes @ (row - mean)[observed], cov - slopes @ cov[observed]


def compute_observed_log_likelihood(mean, cov, Y):
    """Return twice the log-likelihood of the observed values, up to a constant."""
    total = 0.0
    for observed in np.unique(~np.isnan(Y), axis=0):
        centered = (Y - mean)[(~np.isnan(Y) == observed).all(axis=1)][:, observed]
        marginal_cov = cov[np.ix_(observed, observed)]
        total -= np.sum(centered.T * np.linalg.solve(marginal_cov, centered.T))
        total -= len(centered) * np.linalg.slogdet(marginal_cov).logabsdet
    return total


NULL_DISTRIBUTIONS = {
    "chi2_threshold": lambda n, p: stats.chi2(p),
    "f_threshold": lambda n, p: stats.f(p, n - p, scale=p * (n + 1) / (n - p)),
    "beta_threshold": lambda n, p: stats.beta(p / 2, (n - p - 1) / 2, scale=n - 1),
}


class FallbackNormal:
    """A substitute for Normal, used when a port does not define it."""

    def __init__(self, X):
        self.rows = np.asarray(X)
        self.mean, self.cov = compute_moments(self.rows)
        self.n = len(X)

    mle = classmethod(lambda cls, X: cls(X))

    def score(self, Y):
        return compute_naive_scores(self.rows, Y)

    def log_det(self):
        return compute_log_det(self.rows)

    def rank(self):
        return np.linalg.matrix_rank(self.cov)


Normal = getattr(anomaly, "Normal", FallbackNormal)


# --------------------------------------------------------------------------------------
# Calls into the module under test
# --------------------------------------------------------------------------------------


def run_fast_mcd(X, **options):
    """Return the result of fast_mcd as arrays, and assert that X is not modified."""
    original = X.copy()
    solution = anomaly.fast_mcd(X, **options)
    assert_array_equal(X, original)
    raw, reweighted = (
        types.SimpleNamespace(
            mean=np.ravel(fit.mean), cov=np.atleast_2d(fit.cov), n=fit.n
        )
        for fit in (solution.raw, solution.reweighted)
    )
    support = np.array(solution.support, dtype=int)
    inliers = np.array(solution.inliers, dtype=int)
    for indices in support, inliers:
        assert_array_equal(indices, np.intersect1d(indices, range(len(X))))
    return types.SimpleNamespace(
        raw=raw, reweighted=reweighted, support=support, inliers=inliers
    )


def compute_threshold(name, n, p, alpha):
    arguments = (p, alpha) if name == "chi2_threshold" else (n, p, alpha)
    return getattr(anomaly, name)(*arguments)


def fit_mcd_quickly(X, textbook, **options):
    """Call fit_mcd, with few starts in textbook mode, where each start is slow."""
    return fit_mcd(X, textbook=textbook, starts=15 if textbook else 500, **options)


def fit_with_exact_fit_warning(X, **options):
    """Return fit_mcd(X) and the message of its single ExactFitWarning."""
    with pytest.warns(anomaly.ExactFitWarning) as caught:
        fit = fit_mcd(X, **options)
    assert len(caught) == 1
    return fit, str(caught[0].message)


def ignore_exact_fit_warning():
    """Return a context manager that suppresses ExactFitWarning."""
    return warnings.catch_warnings(action="ignore", category=anomaly.ExactFitWarning)


def round_trip_json(fit):
    return anomaly.from_dict(json.loads(json.dumps(fit.to_dict(), allow_nan=False)))


def apply_em_step(fit, Y):
    """Return the fit after one EM iteration on Y, whose E-step is `fit.impute`."""
    mean, cov = compute_moments(fit.impute(Y))
    for row in Y:
        cov += compute_conditional_moments(fit.mean, fit.cov, row)[1] / len(Y)
    factor = np.linalg.cholesky(cov).T
    return dataclasses.replace(fit, mean=mean, factor=factor)


def fit_textbook_mcd(X):
    """Return the textbook fit, which warns of a constraint even if all rows obey it."""
    with ignore_exact_fit_warning():
        return fit_mcd_quickly(X, textbook=True)


parametrize_all_fit_functions = pytest.mark.parametrize(
    "fit_function", [fit_mle, fit_mcd, fit_textbook_mcd]
)


def load_pickle(text):
    return pickle.loads(zlib.decompress(base64.b64decode(text)))


def restore_column_order(model, order):
    """Return the same Gaussian with the permutation `order` of its columns undone."""
    rows = np.r_[model.factor, -model.factor] * len(order) ** 0.5 + model.mean
    return fit_mle(rows[:, np.argsort(order)])


def count_exact_mcd_misses(search):
    """Return for how many of 40 small tables `search` misses the exact MCD."""
    rng = np.random.default_rng(0)
    miss_count = 0
    for n, p in itertools.product(range(9, 14), [2, 3] * 4):
        X, _ = draw_contaminated(rng, n, p, rng.choice([0, 0.3]), 3)
        miss_count += not np.array_equal(
            search(X).support, find_exact_mcd(X, compute_default_h(X))
        )
    return miss_count


def measure_false_positive_ratios(fit_function, n, p, alpha, replicate_count):
    """Return the out-of-sample and in-sample false-positive rates over alpha."""
    rng = np.random.default_rng(n)
    rates = []
    for X in rng.normal(size=(replicate_count, n, p)):
        model = fit_function(X)
        new_flags = model.flag(rng.normal(size=(500, p)), alpha)
        rates.append([new_flags.mean(), model.flag(X, alpha, in_sample=True).mean()])
    return np.mean(rates, axis=0) / alpha


def measure_incomplete_rates(fit_function, n, p, missing_fraction, replicate_count):
    """Return the flag rates at alpha = 0.01, over the tables that are accepted.

    They are for the fitted rows, new complete rows, new incomplete rows, and new rows
    with an error of 30 sd.
    """
    rng = np.random.default_rng(n)
    rates = []
    for _ in range(replicate_count):
        X = mask_at_random(draw_correlated(rng, n, p), rng, missing_fraction)
        try:
            model = fit_function(X)
        except ValueError as error:
            assert "too few observed values" in str(error)
            continue
        Y = draw_correlated(rng, 500, p)
        flags = [
            model.flag(X, in_sample=True),
            model.flag(Y),
            model.flag(mask_at_random(Y, rng, missing_fraction)),
            model.flag(Y + 30 * np.eye(p)[0]),
        ]
        rates.append(list(map(np.mean, flags)))
    assert len(rates) >= replicate_count / 2
    return np.mean(rates, axis=0)


Step = collections.namedtuple("Step", "before rows after")


def record_search(X, **options):
    """Return each step of fast_mcd as (input fit, scored rows, output fit)."""
    steps = []
    scored = []

    class Recorder(anomaly.Normal):
        @classmethod
        def mle(cls, rows):
            fit = super().mle(rows)
            if scored:
                steps.append((*scored.pop(), fit))
            return fit

        def score(self, Y):
            scored[:] = [(self, Y)]
            return super().score(Y)

    anomaly.fast_mcd(X, model=Recorder, **options)
    return [Step(*step) for step in steps]


def split_step_sequences(steps):
    """Split `steps` into sequences in which each step's output is the next input."""
    sequences = []
    for step in steps:
        is_continuation = sequences and sequences[-1][-1].after is step.before
        if is_continuation and sequences[-1][-1].rows is step.rows:
            sequences[-1].append(step)
        else:
            sequences.append([step])
    return sequences


def get_best_final_log_dets(sequences, count):
    """Return the `count` lowest distinct final log-determinants of the sequences."""
    return sorted({sequence[-1].after.log_det() for sequence in sequences})[:count]


def get_initial_log_dets(sequences):
    return sorted(sequence[0].before.log_det() for sequence in sequences)


# For each name: calls with invalid arguments, as (call, a word that any port's message
# must contain, a pattern for the message of anomaly.py).
INVALID_REFERENCE_CALLS = {
    "fast_mcd": [
        (lambda f: f(np.ones(9)), "X", "2-D"),
        (lambda f: f(draw_with_element(np.nan)), "finite", "X .* got nan"),
        (lambda f: f(draw_with_element(np.inf)), "finite", "X .* got inf"),
        (lambda f: f(draw_with_element(-np.inf)), "finite", "X .* got -?inf"),
        (lambda f: f(draw_gaussian(4, 3)), "X", "row count .* at least 5, got 4"),
        (lambda f: f(draw_gaussian(20, 3), h=11), "h", "an integer from 12 to 20"),
        (lambda f: f(draw_gaussian(20, 3), h=21), "h", "an integer from 12 to 20"),
        (lambda f: f(draw_gaussian(20, 3), h=15.5), "h", "must be an integer"),
        (lambda f: f(draw_gaussian(20, 3), starts=0), "starts", "at least 1, got 0"),
    ],
    "Normal": [
        (lambda cls: cls.mle(np.ones(9)), "X", "2-D"),
        (lambda cls: cls.mle(draw_with_element(np.nan)), "finite", "X .* got nan"),
        (lambda cls: cls.mle(HBK).score(draw_with_element(np.nan)), "finite", "Y must"),
        (lambda cls: cls.mle(HBK).score(HBK[:, :1]), "Y", "3 columns, got 1"),
        (lambda cls: cls.mle(HBK[:, :1]).score(HBK), "Y", "1 columns, got 3"),
    ],
    "chi2_threshold": [
        (lambda f: f(0, 0.1), "p", "^p must be an integer of at least 1, got 0$"),
        (lambda f: f(2, 1), "alpha", "strictly between 0 and 1"),
        (lambda f: f(2, 0), "alpha", "strictly between 0 and 1"),
    ],
    "f_threshold": [
        (lambda f: f(3, 3, 0.1), "n", "at least 4 for p=3, got n=3"),
        (lambda f: f(9, 0, 0.1), "p", "p must be an integer"),
    ],
    "beta_threshold": [
        (lambda f: f(4, 3, 0.1), "n", "at least 5 for p=3, got n=4"),
        (lambda f: f(9, 0, 0.1), "p", "p must be an integer"),
    ],
    "consistency_factor": [
        (lambda f: f(0, 0.5), "p", "p must be an integer"),
        (lambda f: f(2, 0), "fraction", "must be in .* got 0"),
    ],
    "breakdown_value": [
        (lambda f: f(9, 2, 2), "h", "an integer from 3 to 9"),
        (lambda f: f(9, 0, 5), "p", "p must be an integer"),
    ],
    "mean_influence": [
        (lambda f: f([1, np.nan]), "finite", "x must be"),
        (lambda f: f(draw_gaussian(9, 2)), "x", "must be a vector"),
    ],
    "mcd_influence": [(lambda f: f([0], 1.5), "fraction", "must be in .* got 1.5")],
}


# --------------------------------------------------------------------------------------
# Assertions
# --------------------------------------------------------------------------------------


def raises_explicit_value_error(keyword):
    """Return a context manager that expects a ValueError containing the word `keyword`.

    Subclasses do not match, because LinAlgError and JSONDecodeError indicate a crash.
    """
    return pytest.raises(
        ValueError,
        match=rf"\b{keyword}\b",
        check=lambda error: type(error) is ValueError,
    )


def assert_is_scaled_mle(fit, X, factor=1.0, tolerance=1e-7):
    """Assert that `fit` is the MLE of X with cov times `factor`, in standard units."""
    mean, cov = compute_moments(X)
    sd = cov.diagonal() ** 0.5
    assert fit.n == len(X)
    assert_allclose((fit.mean - mean) / sd, 0, atol=tolerance)
    assert_allclose((fit.cov / factor - cov) / np.outer(sd, sd), 0, atol=tolerance)


def assert_same_moments(fit, expected, tolerance=1e-6):
    """Assert that two fits have the same mean and cov, in standard units."""
    sd = expected.cov.diagonal() ** 0.5
    assert_allclose((fit.mean - expected.mean) / sd, 0, atol=tolerance)
    assert_allclose((fit.cov - expected.cov) / np.outer(sd, sd), 0, atol=tolerance)


def assert_affine_equivariant(fit_function, X, rng):
    """Assert equivariance under a random map X A + b, and return both fits."""
    p = X.shape[1]
    A = draw_linear_map(rng, p, 100) * 10.0 ** rng.uniform(-3, 3, p)
    b = rng.normal(size=p) @ A * 10
    original = fit_function(X)
    transformed = fit_function(X @ A + b)
    sd = transformed.cov.diagonal() ** 0.5
    assert_allclose((original.mean @ A + b - transformed.mean) / sd, 0, atol=1e-6)
    assert_allclose(
        (A.T @ original.cov @ A - transformed.cov) / np.outer(sd, sd), 0, atol=1e-6
    )
    assert_allclose(
        transformed.score(X @ A + b), original.score(X), rtol=1e-5, atol=1e-7
    )
    return original, transformed


def assert_split_at_cutoff(indices, d, cutoff):
    """Assert that `indices` are the rows with d <= cutoff, up to rounding error."""
    assert d[indices].max() <= cutoff * (1 + 1e-6)
    assert np.delete(d, indices).min(initial=np.inf) >= cutoff * (1 - 1e-6)


def assert_reweighted(solution, X, d):
    """Assert that the solution satisfies steps 6 and 7 (rescaling and reweighting).

    X holds the linearly independent columns, and d the scores under the support's MLE.
    """
    n, p = X.shape
    factor = integrate_consistency_factor(p, len(solution.support) / n)
    assert_split_at_cutoff(solution.inliers, d / factor, stats.chi2.isf(0.025, p))
    for fit, indices, scale in [
        (solution.raw, solution.support, factor),
        (solution.reweighted, solution.inliers, integrate_consistency_factor(p, 0.975)),
    ]:
        leading = types.SimpleNamespace(mean=fit.mean[:p], cov=fit.cov[:p, :p], n=fit.n)
        assert_is_scaled_mle(leading, X[indices], scale, tolerance=1e-6)


def assert_fit_is_bounded(X):
    """Assert that the default fit's threshold and tolerance ellipsoid are bounded."""
    with ignore_exact_fit_warning():
        fit = fit_mcd(X)
    extent = abs(fit.mean) + np.sqrt(fit.threshold() * fit.cov.diagonal())
    assert extent.max() < 1e5
    assert fit.threshold() < 1e4


def assert_detects_outliers(
    X, outlier_count, min_recall=0.95, max_false_positive_rate=0.05
):
    """Assert that the leading `outlier_count` rows are flagged, and few others."""
    flags = outliers(X)
    assert flags[:outlier_count].mean() >= min_recall
    assert flags[outlier_count:].mean() <= max_false_positive_rate


def assert_valid_fit_or_value_error(fit_function, X):
    """Assert that X gives a usable fit, or one of the documented ValueErrors."""
    try:
        with ignore_exact_fit_warning():
            model = fit_function(X)
    except ValueError as error:
        pattern = "too few observed values|lost in rounding"
        if fit_function is fit_mle and np.isnan(X).any() and np.nanmax(X) > 1e200:
            pattern += "|must fit in float64"  # a conditional mean can overflow
        assert re.search(pattern, str(error))
        return
    fitted = getattr(model, "inliers", ~np.isnan(X).all(axis=1))
    rank = model.rank or 1
    fractions = np.ravel(model.observed_fraction)
    effective_count = max(model.n * min(fractions.mean() ** 3, *fractions), rank + 1)
    f_cutoff = anomaly.f_threshold(effective_count, rank, 0.01)
    assert np.isfinite(model.score(X)[fitted]).all()
    assert model.threshold() <= max(f_cutoff, 1e4)
    assert not np.isnan(model.pvalue(X)[fitted]).any()


def assert_matched_by_name(make_table):
    """Assert name matching for the table type that make_table(columns) returns."""
    X = draw_gaussian(30, 3)
    a, b, c = X.T
    fit = fit_mle({"a": a, "b": b, "c": c})
    reordered = make_table({"c": c, "a": a, "b": b})
    assert_allclose(fit.score(reordered), fit.score(X))
    assert fit_mle(reordered).columns == ("c", "a", "b")
    with pytest.raises(ValueError, match=r"column 'b' must .* missing"):
        fit.score(make_table({"a": a, "z": b, "c": c}))


# --------------------------------------------------------------------------------------
# Fixtures and project files
# --------------------------------------------------------------------------------------


@pytest.fixture(params=["pandas", "polars"])
def frame_library(request):
    return pytest.importorskip(request.param)


requires_project_files = pytest.mark.skipif(
    not IS_PROJECT_MODULE or not (TEST_DIRECTORY / "examples.py").exists(),
    reason="tests the project's files, not a copy's behaviour",
)


def run_python(directory, code, *arguments):
    """Run `code` in a new interpreter with a copy of the module, and return stdout."""
    shutil.copy(MODULE_PATH, directory / "anomaly.py")
    (directory / "script.py").write_text(code)
    command = [sys.executable, "script.py", *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout


def read_project_file(name):
    return (TEST_DIRECTORY / name).read_text(encoding="utf-8")


def get_readme_code(keyword):
    """Return the only Python block of the README that contains `keyword`."""
    blocks = re.findall(
        r"```python\n(.*?)```", read_project_file("README.md"), re.DOTALL
    )
    assert len(blocks) == 5  # each has a test
    (block,) = [block for block in blocks if keyword in block]
    return block


def run_readme_code(directory, code):
    """Run a README block beside Part I, as `mcd`, and return its output lines."""
    if "pandas" in code:
        pytest.importorskip("pandas")
    part_one = read_project_file("anomaly.py").partition("\n# Part II")[0]
    (directory / "mcd.py").write_text(part_one, encoding="utf-8")
    if "ExactFitWarning" in code:
        code = "import warnings; warnings.filterwarnings('ignore', 'exact')\n" + code
    return run_python(directory, code).splitlines()


def load_readme_wrapper(*python_arguments):
    """Return the README's fast_mcd wrapper, with a Python program as the port."""
    command = repr([sys.executable, *map(str, python_arguments)])
    code = get_readme_code("subprocess").replace('["Rscript", "port.R"]', command)
    namespace = {}
    exec(code, namespace)
    return namespace["fast_mcd"]


# --------------------------------------------------------------------------------------
# Tests of Part I
# --------------------------------------------------------------------------------------


class TestFastMcd:
    """fast_mcd, the only name that a port must define.

    The search is a heuristic, and a port has its own generator and rounding errors.
    Only theorems are asserted for every input. Other properties are asserted as rates
    over fixed inputs.
    """

    @reference
    @pytest.mark.parametrize("row_range", [(12, 150), (601, 7000)])
    @given(st.data(), st.none() | st.floats(0, 1))
    def test_solution_is_a_reweighted_c_step_fixed_point(
        self, row_range, data, h_position
    ):
        X = data.draw(tables(row_range, scaled=False)) * 1e3 + 50
        min_h = compute_default_h(X)
        h = (
            None
            if h_position is None
            else min_h + int(h_position * (len(X) - 1 - min_h))
        )
        solution = run_fast_mcd(X, h=h, starts=5)
        d = compute_naive_scores(X[solution.support], X)
        assert len(solution.support) == (h or min_h)
        assert_split_at_cutoff(solution.support, d, d[solution.support].max())
        assert_reweighted(solution, X, d)

    @reference
    @pytest.mark.parametrize(
        ("n", "p", "h"), [(3, 1, 2), (20, 1, 11), (20, 2, 11), (21, 2, 12)]
    )
    def test_default_h_is_half_of_n_plus_p_plus_one(self, n, p, h):
        assert len(run_fast_mcd(draw_gaussian(n, p), starts=1).support) == h

    @reference
    @reduced_examples
    @given(tables(scaled=False))
    def test_mcd_of_all_rows_is_the_mle(self, X):
        solution = run_fast_mcd(X, h=len(X))
        assert_is_scaled_mle(solution.raw, X)
        assert_is_scaled_mle(solution.reweighted, X)
        assert len(solution.support) == len(solution.inliers) == len(X)

    @reference
    @given(
        tables(row_range=(5, 200), column_range=(1, 1), scaled=False), st.floats(0, 1)
    )
    def test_univariate_mcd_is_the_minimum_variance_window(self, X, h_position):
        n = len(X)
        h = compute_default_h(X) + int(h_position * (n - compute_default_h(X)))
        # Shift the leading rows so that the last window is optimal.
        shifted = X - 1e3 * (np.arange(n) < n - h)[:, None]
        for Y in X, shifted, -shifted:
            x = np.sort(Y[:, 0])
            min_variance = min(x[i : i + h].var() for i in range(n - h + 1))
            assert Y[run_fast_mcd(Y, h=h, starts=1).support].var() == pytest.approx(
                min_variance
            )

    @reference
    def test_solution_is_affine_equivariant(self):
        """Equal supports must give equivariant fits, and supports may rarely differ."""
        rng = np.random.default_rng(0)
        changed_support_count = 0
        for n, p in itertools.product((15, 20, 25), (1, 2, 3)):
            X, _ = draw_contaminated(rng, n, p, 0.2, 3)
            A = draw_linear_map(rng, p, 100) * 10.0 ** rng.uniform(-2, 2, p)
            b = rng.normal(size=p) @ A * 10
            original = run_fast_mcd(X, starts=100)
            transformed = run_fast_mcd(X @ A + b, starts=100)
            if np.array_equal(original.support, transformed.support):
                assert_array_equal(original.inliers, transformed.inliers)
                fit = transformed.reweighted
                inverse = np.linalg.inv(A)
                assert_allclose(
                    (fit.mean - b) @ inverse, original.reweighted.mean, atol=1e-6
                )
                assert_allclose(
                    inverse.T @ fit.cov @ inverse, original.reweighted.cov, 0, 1e-6
                )
            else:
                changed_support_count += 1
        assert changed_support_count <= 2

    @reference
    def test_search_rarely_misses_the_exact_mcd_for_small_n(self):
        assert count_exact_mcd_misses(lambda X: run_fast_mcd(X, starts=200)) <= 1

    @reference
    def test_search_is_as_good_as_converging_ten_starts(self):
        """With ten starts, every start is a finalist and is iterated to convergence.

        The rank after two C-steps predicts the final rank poorly on Gaussian data. Over
        seeds, the mean excess is 0.000 (sd 0.0006) for a correct search, and 0.016
        (sd 0.002) for a search that keeps one finalist.
        """
        rng = np.random.default_rng(0)
        excesses = []
        for seed in range(48):
            X = draw_gaussian(500, 10, seed)
            support = run_fast_mcd(X, starts=10, rng=seed).support
            excesses.append(
                compute_log_det(X[support]) - search_min_log_det(X, 10, rng)
            )
        assert np.mean(excesses) < 0.005

    @reference
    def test_search_excludes_a_cluster_just_below_breakdown(self):
        """A start of p + 1 rows is often outlier-free, unlike a start of h rows."""
        rng = np.random.default_rng(0)
        failure_count = 0
        for n, p in itertools.product((30, 61, 100), (1, 2, 3, 4)):
            X = rng.normal(size=(n, p))
            outlier_count = n - compute_default_h(X)
            X[:outlier_count] += 1e3 * rng.choice([-1, 1], p)
            failure_count += run_fast_mcd(X, starts=250).inliers.min() < outlier_count
        assert failure_count <= 1

    @reference
    @pytest.mark.parametrize("n", [1000, 10_000])
    def test_search_excludes_sorted_outliers_for_large_n(self, n):
        rng = np.random.default_rng(0)
        failure_count = 0
        for _ in range(3):
            X, outlier_count = draw_contaminated(rng, n, 3, 0.4, 4)
            failure_count += run_fast_mcd(X, starts=150).inliers.min() < outlier_count
            failure_count += (
                run_fast_mcd(X[::-1], starts=150).inliers.max() >= n - outlier_count
            )
        assert failure_count <= 1

    @reference
    @pytest.mark.parametrize("p", [2, 3])
    @pytest.mark.parametrize("slope", [0, 1])
    def test_exact_fit_is_reweighted_within_its_hyperplane(self, p, slope):
        # Quantize so that the linear constraint holds exactly.
        X = (1024 * draw_gaussian(100, p)).round() / 1024
        X[:8, 0] += 10
        X[:85, -1] = slope * X[:85, 0] + 0.25
        solution = run_fast_mcd(X, starts=60)
        d = compute_naive_scores(X[solution.support, :-1], X[:, :-1])
        d[85:] = np.inf
        assert solution.support.max() < 85
        assert solution.inliers.min() >= 8
        assert_reweighted(solution, X[:, :-1], d)

    @reference
    @pytest.mark.parametrize("kind", REDUNDANT_COLUMN_KINDS)
    def test_outliers_within_a_hyperplane_are_excluded(self, kind):
        inliers = run_fast_mcd(draw_with_redundant_column(kind), starts=50).inliers
        assert inliers.min() >= 40
        assert len(inliers) > 115

    @reference
    def test_identical_rows_are_all_inliers(self):
        solution = run_fast_mcd(np.full((9, 2), 0.25), starts=3)
        assert_array_equal(solution.inliers, range(9))
        assert_array_equal(solution.reweighted.cov, 0)

    @reference
    @pytest.mark.parametrize("n", [100, 700])
    def test_seed_determines_the_search_and_more_starts_improve_it(self, n):
        X = draw_gaussian(n, 12)

        def compute_log_dets(starts):
            solutions = [run_fast_mcd(X, starts=starts, rng=seed) for seed in range(5)]
            return np.array(
                [compute_log_det(X[solution.support]) for solution in solutions]
            )

        single_start = compute_log_dets(1)
        assert_array_equal(compute_log_dets(1), single_start)
        assert np.ptp(single_start) > 1e-6
        # For n > 600 the improvement is too small to assert.
        assert n > 600 or compute_log_dets(60).mean() < single_start.mean()

    @reference
    def test_covariance_matches_robustbase_up_to_the_divisor(self):
        """Recorded from covMcd(x, use.correction=FALSE), in robustbase 0.99.7."""
        wood = run_fast_mcd(WOOD, starts=2000).reweighted
        assert wood.n == 13
        assert_allclose(wood.mean[:2], [0.586923076923, 0.122230769231])
        assert_allclose(
            wood.cov[0, :2] * 13 / 12, [0.005447511653589, 0.00102207541695]
        )
        univariate = run_fast_mcd(HBK[:, :1]).reweighted
        assert_allclose(univariate.mean, 1.53770491803)
        assert_allclose(
            univariate.cov * univariate.n / (univariate.n - 1), 1.32991361781
        )


class TestReferenceArguments:
    """Validation and conversion of arguments in Part I."""

    @pytest.mark.parametrize(
        ("name", "call", "keyword", "message"),
        [
            pytest.param(
                name, *case, marks=make_reference_marks(name), id=f"{name}-{i}"
            )
            for name, cases in INVALID_REFERENCE_CALLS.items()
            for i, case in enumerate(cases)
        ],
    )
    def test_invalid_reference_arguments_raise_value_error(
        self, name, call, keyword, message
    ):
        with raises_explicit_value_error(keyword) as caught:
            call(getattr(anomaly, name))
        if IS_PROJECT_MODULE:
            caught.match(message)

    @requires_model_argument
    @pytest.mark.parametrize("p", [1, 3])
    def test_reference_converts_numeric_input_to_float64(self, p):
        X = (100 + 20 * draw_gaussian(60, p)).round()
        expected = anomaly.fast_mcd(X, starts=9).reweighted
        for representation in make_numeric_representations(X):
            assert_array_equal(
                anomaly.fast_mcd(representation, starts=9).reweighted.cov, expected.cov
            )
            assert_array_equal(
                Normal.mle(representation).score(representation), Normal.mle(X).score(X)
            )

    @requires_model_argument
    @pytest.mark.parametrize("p", [1, 3])
    def test_reference_excludes_a_large_value_and_rejects_one_that_could_overflow(
        self, p
    ):
        X = draw_gaussian(20, p)
        X[5, 0] = 1e90
        assert 5 not in anomaly.fast_mcd(X, starts=9).inliers
        X[5, 0] = 1e160
        with pytest.raises(ValueError, match=r"magnitudes below 1e\+100"):
            anomaly.fast_mcd(X, starts=9)


class TestNormal:
    """The Gaussian model: MLE, score, determinant and rank."""

    @requires_names("Normal")
    @given(tables())
    def test_mle_score_and_log_det_match_their_definitions(self, X):
        fit = Normal.mle(X)
        assert_is_scaled_mle(fit, X)
        assert_allclose(fit.score(X), compute_naive_scores(X, X), rtol=1e-5, atol=1e-7)
        assert fit.score(X).mean() == pytest.approx(X.shape[1], rel=1e-5)
        assert fit.log_det() == pytest.approx(compute_log_det(X), abs=1e-5)
        assert_allclose(fit.scaled(4).score(X), fit.score(X) / 4, rtol=1e-6, atol=1e-9)
        assert (fit.rank(), fit.is_singular()) == (X.shape[1], False)

    @requires_names("Normal")
    @given(tables(scaled=False), rngs, st.floats(1e-3, 0.5))
    def test_mle_maximises_the_likelihood(self, X, rng, step_size):
        fit = Normal.mle(X)
        p = X.shape[1]
        L = np.linalg.cholesky(fit.cov)
        perturbed_mean = fit.mean + step_size * L @ rng.normal(size=p)
        perturbed_root = L @ (np.eye(p) + step_size * draw_linear_map(rng, p, 2))

        def compute_log_likelihood(mean, cov):
            return stats.multivariate_normal(mean, cov).logpdf(X).sum()

        constant = fit.log_det() + p * math.log(2 * math.pi)
        maximum = compute_log_likelihood(fit.mean, fit.cov)
        assert -2 * maximum == pytest.approx(np.sum(fit.score(X) + constant))
        assert compute_log_likelihood(perturbed_mean, fit.cov) < maximum
        assert (
            compute_log_likelihood(fit.mean, perturbed_root @ perturbed_root.T)
            < maximum
        )

    @requires_names("Normal")
    @given(rngs, st.sampled_from([0, 1]), st.sampled_from([1e-9, 1, 1e9]))
    def test_singular_fit_scores_are_finite_on_its_hyperplane_and_inf_off_it(
        self, rng, slope, unit
    ):
        X = rng.normal(size=(50, 3))
        Y = np.insert(X, 2, slope * (X[:, 0] + X[:, 1]) + 0.1, axis=1) * unit
        fit = Normal.mle(Y)
        assert (fit.rank(), fit.is_singular()) == (3, True)
        assert_allclose(fit.score(Y), compute_naive_scores(X, X), rtol=1e-5)
        assert np.isinf(fit.score(Y + 1e-4 * unit * np.eye(4)[2])).all()
        assert -np.inf < Normal.mle(Y / 2).log_det() < fit.log_det()

    @requires_names("Normal")
    @given(rngs, st.sampled_from([0, 3, 30, 100, 1000]), st.sampled_from([1, 10]))
    def test_fitted_rows_score_finite_with_a_float32_sum_column(self, rng, mean, sd):
        a, b = rng.normal(mean, sd, (2, 300)).astype(np.float32)
        X = make_sum_columns(a, b).astype(float)
        assert np.isfinite(Normal.mle(X).score(X)).all()


class TestThresholds:
    """The null distributions of the score, and the consistency factor."""

    @parametrize_names(*NULL_DISTRIBUTIONS)
    @given(st.integers(1, 50), st.integers(2, 5000), st.floats(1e-4, 0.99))
    def test_thresholds_are_quantiles_of_the_null_distributions(
        self, name, p, residual_df, alpha
    ):
        n = p + residual_df
        assert compute_threshold(name, n, p, alpha) == pytest.approx(
            NULL_DISTRIBUTIONS[name](n, p).isf(alpha)
        )

    @parametrize_names(*NULL_DISTRIBUTIONS)
    @pytest.mark.parametrize("alpha", [0.5, 1e-3, 1e-15, 1e-100])
    def test_thresholds_match_bivariate_closed_forms(self, name, alpha):
        expected = {
            "chi2_threshold": -2 * math.log(alpha),
            "f_threshold": 43 * (alpha ** (-1 / 20) - 1),
            "beta_threshold": 41 * (1 - alpha ** (2 / 39)),
        }
        assert compute_threshold(name, 42, 2, alpha) == pytest.approx(expected[name])

    @parametrize_names("f_threshold", "beta_threshold")
    def test_thresholds_invert_the_survival_function_for_any_n(self, name):
        # At n = 12 the Beta threshold is within rounding error of n - 1.
        row_counts = [12] * (name == "f_threshold") + [1000, 10**5, 10**7, 10**9]
        for n, p, alpha in itertools.product(
            row_counts, [1, 3, 10], [0.1, 1e-3, 1e-6, 1e-12]
        ):
            tail_probability = NULL_DISTRIBUTIONS[name](n, p).sf(
                compute_threshold(name, n, p, alpha)
            )
            assert tail_probability == pytest.approx(alpha, rel=1e-5, abs=0)
        asymptote = stats.chi2.isf(0.01, 3)
        assert compute_threshold(name, 10**18, 3, 0.01) == pytest.approx(
            asymptote, rel=1e-5
        )

    @parametrize_names("f_threshold", "beta_threshold")
    @pytest.mark.parametrize("alpha", [1e-50, 1e-100, 1e-200, 1e-300])
    def test_tiny_alpha_gives_a_finite_threshold_or_value_error(self, name, alpha):
        for n, p in itertools.product(range(11, 16), (1, 5, 9)):
            try:
                assert 0 < compute_threshold(name, n, p, alpha) < np.inf
            except ValueError as error:
                assert f"at least {alpha}" not in str(error)
                assert "alpha must be at least" in str(error) or not IS_PROJECT_MODULE

    @requires_names("f_threshold", "beta_threshold")
    @pytest.mark.parametrize(("n", "p"), [(8, 1), (12, 4), (40, 10)])
    def test_scores_are_f_distributed_out_of_sample_and_beta_in_sample(self, n, p):
        draws = np.random.default_rng(0).normal(size=(2000, n + 50, p))
        d = np.array([compute_naive_scores(X[:n], X) for X in draws])
        new_rate = np.mean(d[:, n:] > anomaly.f_threshold(n, p, 0.05))
        fitted_rate = np.mean(d[:, :n] > anomaly.beta_threshold(n, p, 0.05))
        assert new_rate == pytest.approx(0.05, rel=0.1)
        assert fitted_rate == pytest.approx(0.05, rel=0.1)

    @requires_names("consistency_factor")
    @given(st.integers(1, 20), st.floats(0.3, 0.99))
    def test_consistency_factor_matches_numerical_integration(self, p, fraction):
        expected = integrate_consistency_factor(p, fraction)
        assert anomaly.consistency_factor(p, fraction) == pytest.approx(expected)
        assert anomaly.consistency_factor(p, 1) == 1


class TestSearchSteps:
    """The C-step and the other public components of Fast-MCD."""

    @requires_names("nearest")
    @given(tables_with_subsets())
    def test_c_step_decreases_the_determinant_until_a_fixed_point(self, case):
        X, subset = case
        for before, after in itertools.pairwise(iterate_c_steps(X, subset)):
            actual = anomaly.nearest(X, Normal.mle(X[before]), len(subset))
            assert_array_equal(actual, after)
            assert compute_log_det(X[after]) < compute_log_det(X[before])

    @requires_names("nearest")
    def test_nearest_breaks_ties_by_lowest_index(self):
        x = np.random.default_rng(0).choice([-2.0, -1, 0, 1, 2], 300)
        expected = sorted(sorted(range(300), key=lambda i: abs(x[i]))[:110])
        fit = Normal.mle(np.c_[[-1.0, 1]])
        assert_array_equal(anomaly.nearest(x[:, None], fit, 110), expected)

    @parametrize_names("concentrate", "two_steps", "converge")
    @given(tables_with_subsets())
    def test_step_functions_match_naive_c_steps(self, name, case):
        X, subset = case
        step_count = {"concentrate": 1, "two_steps": 2, "converge": len(X) ** 2}[name]
        step = getattr(anomaly, name)
        expected = iterate_c_steps(X, subset)[: step_count + 1][-1]
        assert_is_scaled_mle(step(X, Normal.mle(X[subset]), len(subset)), X[expected])
        assert step(X, Normal.mle(X[subset] / 1000), len(subset)).n == len(subset)

    @requires_names("least_variance_run")
    @given(
        rngs, st.integers(5, 200), st.floats(0, 1), st.sampled_from([0, -1e12, 1e12])
    )
    def test_least_variance_run_is_exact_with_extreme_values(
        self, rng, n, h_position, offset
    ):
        h = n // 2 + 1 + int(h_position * (n - n // 2 - 1))
        x = rng.normal(size=n) + offset * (np.arange(n) < n - h)
        windows = np.lib.stride_tricks.sliding_window_view(np.sort(x), h)
        actual = anomaly.least_variance_run(x[:, None], h)
        assert_array_equal(np.ravel(actual), windows[windows.var(axis=1).argmin()])

    @requires_names("least_variance_run")
    @pytest.mark.parametrize("spacing", [1, 0.1, 1 / 3, 7e5])
    def test_least_variance_run_breaks_ties_by_lowest_window(self, spacing):
        X = 0.3 + spacing * np.arange(12.0)[:, None]
        assert_array_equal(anomaly.least_variance_run(X[::-1], 7), X[:7])

    @requires_names("best")
    def test_best_returns_the_ten_lowest_distinct_determinants(self):
        X = draw_gaussian(20, 2)
        scales = np.random.default_rng(0).permutation([*range(1, 14)] * 3)
        finalists = anomaly.best([Normal.mle(scale * X) for scale in scales])
        expected = [compute_log_det(scale * X) for scale in range(1, 11)]
        assert [fit.log_det() for fit in finalists] == pytest.approx(expected)

    @requires_names("random_start")
    def test_random_start_fits_the_h_rows_nearest_to_an_elemental_subset(self):
        X = draw_gaussian(8, 2)
        possible = set()
        for triple in map(list, itertools.permutations(range(8), 3)):
            d = compute_naive_scores(X[triple], X)
            # The three scores are tied, so every order of them is valid.
            d[triple] += [0, 1e-9, 2e-9]
            possible.add(round(compute_log_det(X[np.argsort(d)[:5]]), 6))
        rng = np.random.default_rng(0)
        starts = [anomaly.random_start(X, 5, rng, Normal) for _ in range(300)]
        observed = {round(start.log_det(), 6) for start in starts}
        assert observed <= possible
        assert len(observed) > 0.7 * len(possible)

    @parametrize_names("search", "nested_search")
    def test_search_returns_finalists_in_ascending_determinant_order(self, name):
        X, outlier_count = draw_contaminated(np.random.default_rng(0), 200, 3, 0.3, 5)
        group_rows = [100] * (name == "nested_search")
        rng = np.random.default_rng(0)
        fits = getattr(anomaly, name)(X, 102, 60, rng, Normal, *group_rows)
        assert [fit.n for fit in fits] == [102] * 10
        assert (np.diff([fit.log_det() for fit in fits]) > 0).all()
        assert (
            fits[0].score(X)[:outlier_count].min()
            > fits[0].score(X)[outlier_count:].max()
        )

    @parametrize_names("Solution", "Influence")
    def test_result_tuples_unpack_in_documented_order(self, name):
        names = {"Solution": "reweighted raw support inliers", "Influence": "mean cov"}
        fields = names[name].split()
        assert (
            list(getattr(anomaly, name)(**{field: field for field in fields})) == fields
        )


class TestBreakdownAndInfluence:
    """The closed forms of the breakdown value and the influence functions."""

    @requires_names("breakdown_value")
    @given(
        tables(
            row_range=(8, 12), column_range=(1, 3), outlier_fractions=(0,), scaled=False
        ),
        st.data(),
    )
    def test_exact_mcd_breaks_down_exactly_at_the_breakdown_value(self, X, data):
        n, p = X.shape
        h = data.draw(st.integers(p + 2, n - 1))
        outlier_count = round(n * anomaly.breakdown_value(n, p, h))

        def breaks_down(outlier_count, row):
            Y = np.vstack([np.tile(row, (outlier_count, 1)), X[outlier_count:]])
            rows = Y[find_exact_mcd(Y, h)]
            singular_values = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)
            return abs(rows).max() > 1e9 or singular_values.min() < 1e-10

        replacements = np.full(p, 1e11), X[-1]
        assert any(breaks_down(outlier_count, row) for row in replacements)
        assert not any(breaks_down(outlier_count - 1, row) for row in replacements)

    @requires_names("mcd_influence")
    @pytest.mark.parametrize("fraction", [0.75, 1])
    @pytest.mark.parametrize("x", [(0.3, 0.2), (-0.9, 0.8), (3, 1)])
    def test_mcd_influence_matches_finite_contamination(self, fraction, x):
        X = make_gaussian_spiral(60_000)
        before = fit_raw_mcd_from_mle(X, fraction)
        Y = np.vstack([X, np.tile(x, (500, 1))])
        change = fit_raw_mcd_from_mle(Y, fraction) - before
        expected = np.vstack(anomaly.mcd_influence(x, fraction))
        assert_allclose(change * len(Y) / 500, expected, rtol=0.06, atol=0.1)

    @requires_names("mcd_influence")
    @pytest.mark.parametrize(("p", "fraction"), [(1, 0.5), (2, 0.75), (3, 1), (7, 0.6)])
    def test_mcd_influence_satisfies_the_fisher_consistency_identities(
        self, p, fraction
    ):
        """The influence has mean 0, and covariance 1 with the likelihood score."""
        direction = np.full(p, p**-0.5)
        quantile = min(stats.chi2.ppf(fraction, p), 50)

        def compute_integrands(r):
            d = r**2
            mean, cov = anomaly.mcd_influence(r * direction, fraction)
            trace = np.trace(cov)
            # The radial component of cov, minus the mean eigenvalue.
            excess = direction @ cov @ direction - trace / p
            products = [mean @ direction * r, trace * (d - p) / 2, excess * d / (p + 2)]
            return stats.chi.pdf(r, p) * np.array([trace, *products])

        intervals = (0, quantile**0.5), (quantile**0.5, 12)
        means = sum(
            integrate.quad_vec(compute_integrands, *interval, epsrel=1e-6)[0]
            for interval in intervals
        )
        assert_allclose(means, [0, p, p, p - 1], atol=1e-5)

    @parametrize_names("mean_influence", "median_influence")
    @given(st.floats(0.1, 50), st.sampled_from([-1, 1]))
    def test_location_influence_matches_finite_contamination(
        self, name, magnitude, sign
    ):
        sample = stats.norm.ppf((np.arange(5000) + 0.5) / 5000)
        x = sign * magnitude
        contaminated = np.append(sample, [x, x])
        estimator, rel = (
            (np.mean, 1e-6) if name == "mean_influence" else (np.median, 1e-3)
        )
        change = estimator(contaminated) * len(contaminated) / 2
        assert change == pytest.approx(getattr(anomaly, name)(x)[0], rel=rel)

    @requires_names("mcd_influence", "converge", "Normal")
    def test_mcd_influence_gives_the_asymptotic_variance(self):
        influences = [
            anomaly.mcd_influence(x, 0.75).cov[0, 0] for x in make_gaussian_spiral(5000)
        ]
        draws = np.random.default_rng(0).normal(size=(500, 1000, 2))
        variances = [anomaly.converge(X, Normal.mle(X), 750).cov[0, 0] for X in draws]
        variance = 1000 * np.var(variances) * integrate_consistency_factor(2, 0.75) ** 2
        assert np.var(influences) == pytest.approx(variance, rel=0.2)

    @requires_names("mcd_influence")
    @given(rngs, st.integers(1, 5))
    def test_mcd_influence_is_constant_beyond_the_cutoff(self, rng, p):
        direction = rng.choice([-1, 1], p)
        moderate = anomaly.mcd_influence(10 * direction, 0.5)
        extreme = anomaly.mcd_influence(1e300 * direction)
        assert_array_equal(np.vstack(moderate), np.vstack(extreme))


class TestPublishedSearch:
    """The published sequence of steps, instrumented through the `model` argument."""

    @requires_model_argument
    def test_small_n_uses_500_starts_two_c_steps_and_ten_finalists(self):
        X = draw_gaussian(600, 3)
        sequences = split_step_sequences(record_search(X))
        starts = [sequence for sequence in sequences if sequence[0].before.n == 4]
        # The last two sequences are the raw fit and the reweighting.
        finalists = sequences[len(starts) : -2]
        assert len(starts) == 500
        # One step expands the start to h rows, and two C-steps follow.
        assert {len(sequence) for sequence in starts} == {3}
        assert {step.after.n for sequence in starts for step in sequence} == {302}
        assert get_initial_log_dets(finalists) == get_best_final_log_dets(starts, 10)

    @requires_model_argument
    @pytest.mark.parametrize(
        ("n", "group_count", "group_rows", "finalist_count"),
        [(602, 2, 301, 10), (1200, 4, 300, 10), (5000, 5, 300, 10), (5001, 5, 300, 1)],
    )
    def test_large_n_is_searched_in_groups_and_then_in_their_union(
        self, n, group_count, group_rows, finalist_count
    ):
        X = draw_gaussian(n, 2)
        sequences = split_step_sequences(record_search(X, starts=100))
        in_groups = sequences[:100]
        merged = sequences[100 : 100 + 10 * group_count]
        final = sequences[100 + 10 * group_count : -2]
        by_group = [
            in_groups[i : i + 100 // group_count]
            for i in range(0, 100, 100 // group_count)
        ]
        rows = np.vstack([group[0][0].rows for group in by_group])
        h = compute_default_h(X)

        assert {len(sequence) for sequence in in_groups} == {3}
        assert {sequence[-1].after.n for sequence in in_groups} == {group_rows * h // n}
        assert len(np.unique(rows, axis=0)) == group_count * group_rows
        assert 0.35 < np.isin(by_group[0][0][0].rows, X[: n // 2]).mean() < 0.65

        retained = [
            value for group in by_group for value in get_best_final_log_dets(group, 10)
        ]
        assert get_initial_log_dets(merged) == sorted(retained)
        assert {len(sequence) for sequence in merged} == {2}
        assert_array_equal(
            np.unique(merged[0][0].rows, axis=0), np.unique(rows, axis=0)
        )
        assert {sequence[-1].after.n for sequence in merged} == {len(rows) * h // n}

        assert get_initial_log_dets(final) == get_best_final_log_dets(
            merged, finalist_count
        )
        assert {sequence[-1].after.n for sequence in final} == {h}

    @requires_model_argument
    @pytest.mark.parametrize(("n", "group_rows"), [(700, 700), (701, 351), (1500, 375)])
    def test_groups_have_at_least_five_rows_per_column(self, n, group_rows):
        assert len(record_search(draw_gaussian(n, 70), starts=1)[0].rows) == group_rows

    @requires_model_argument
    def test_singular_start_grows_only_to_the_rank_of_the_data(self):
        X = draw_with_redundant_column("constant")[1:]
        assert {
            sequence[0].before.n
            for sequence in split_step_sequences(record_search(X, starts=9))[:9]
        } == {5}

    @requires_model_argument
    @given(rngs)
    def test_support_is_that_of_the_best_converged_finalist(self, rng):
        X = rng.normal(size=(200, 6))
        sequences = split_step_sequences(record_search(X, starts=12))[:-2]
        support = anomaly.fast_mcd(X, starts=12).support
        assert [compute_log_det(X[support])] == pytest.approx(
            get_best_final_log_dets(sequences, 1)
        )

    @requires_model_argument
    def test_singular_start_grows_one_row_at_a_time(self):
        X = np.c_[draw_gaussian(100, 1), np.arange(100) % 5 == 0]
        start_sizes = [
            sequence[0].before.n
            for sequence in split_step_sequences(record_search(X, h=90))[:500]
        ]
        # A start of five rows is singular if its second column is constant.
        singular_probability = (math.comb(80, 5) + math.comb(20, 5)) / math.comb(100, 5)
        assert min(start_sizes) == 3
        assert np.mean(np.array(start_sizes) > 5) == pytest.approx(
            singular_probability, abs=0.06
        )

    @requires_model_argument
    @pytest.mark.parametrize(("X", "best_log_det"), BEST_KNOWN_LOG_DETS)
    def test_reference_reaches_the_best_known_determinant(self, X, best_log_det):
        log_dets = [
            compute_log_det(X[anomaly.fast_mcd(X, rng=seed).support])
            for seed in range(5)
        ]
        assert np.median(log_dets) == pytest.approx(best_log_det, abs=1e-6)

    @requires_model_argument
    @given(tables(scaled=False) | tables(row_range=(601, 1800), scaled=False), rngs)
    def test_reference_is_affine_equivariant(self, X, rng):
        assert_affine_equivariant(anomaly.Normal.mle, X, rng)
        assert_affine_equivariant(
            lambda X: anomaly.fast_mcd(X, starts=10).reweighted, X, rng
        )

    @requires_model_argument
    @given(
        tables(
            row_range=(20, 80),
            column_range=(1, 3),
            outlier_fractions=(0,),
            scaled=False,
        ),
        rngs,
    )
    def test_search_excludes_gross_errors_just_below_breakdown(self, X, rng):
        n, p = X.shape
        outlier_count = (
            round(n * anomaly.breakdown_value(n, p, compute_default_h(X))) - 1
        )
        distances = 10 ** rng.uniform(9, 10, (outlier_count, 1))
        X[:outlier_count] = distances * rng.choice([-1, 1], (outlier_count, p))
        solution = anomaly.fast_mcd(X, starts=200 if p > 2 else 60)
        assert solution.inliers.min() >= outlier_count


# --------------------------------------------------------------------------------------
# Tests of Part II
# --------------------------------------------------------------------------------------


class TestAgreementWithReference:
    """Part II gives the results of Part I."""

    @given(tables())
    def test_fit_mle_matches_the_reference_mle(self, X):
        reference_fit = anomaly.Normal.mle(X)
        assert_allclose(fit_mle(X).mean, reference_fit.mean)
        assert_allclose(
            fit_mle(X).score(X), reference_fit.score(X), rtol=1e-5, atol=1e-7
        )

    @given(tables() | tables(row_range=(601, 2000)), st.integers(0, 99))
    def test_textbook_mode_is_fast_mcd_with_a_chi_square_cutoff(self, X, seed):
        options = {"starts": 10, "rng": seed}
        fit = fit_mcd(X, textbook=True, **options)
        solution = anomaly.fast_mcd(X, **options)
        d = solution.reweighted.score(X)
        assert_array_equal(fit.support, solution.support)
        assert_array_equal(np.flatnonzero(fit.inliers), solution.inliers)
        assert_allclose(fit.score(X), d, rtol=1e-4, atol=1e-6)
        flags = outliers(X, 0.1, textbook=True, **options)
        assert_array_equal(flags, d > stats.chi2.isf(0.1, X.shape[1]))

    @given(tables_with_subsets())
    def test_c_step_matches_the_naive_c_step(self, case):
        assert_array_equal(anomaly.c_step(*case), apply_naive_c_step(*case))

    def test_c_step_stays_in_the_subspace_of_a_singular_subset(self):
        X = np.c_[draw_gaussian(30, 2), np.arange(30) % 3 == 0]
        on_hyperplane = np.flatnonzero(X[:, 2] == 0)
        expected = on_hyperplane[apply_naive_c_step(X[on_hyperplane, :2], range(12))]
        assert_array_equal(anomaly.c_step(X, on_hyperplane[:12]), expected)

    def test_c_step_excludes_an_overflowing_row_without_a_warning(self):
        assert anomaly.c_step([0, 1, 2, 3, 1e151], [0, 1, 2]).tolist() == [0, 1, 2]

    @pytest.mark.parametrize("scale", [1, 0.1, 1 / 3, 7e5])
    def test_c_step_breaks_ties_by_lowest_index(self, scale):
        x = 0.3 + scale * np.array([2, -1, 0, -2, 1, 9, 0.5])
        assert anomaly.c_step(x, [0, 1, 3, 4]).tolist() == [1, 2, 4, 6]
        assert anomaly.c_step(x[:6], [0, 1, 3, 4]).tolist() == [0, 1, 2, 4]

    @parametrize_textbook
    @given(tables() | tables(row_range=(601, 12_000)))
    def test_support_is_a_c_step_fixed_point(self, textbook, X):
        fit = fit_mcd_quickly(X, textbook)
        assert len(fit.support) == compute_default_h(X)
        assert_array_equal(anomaly.c_step(X, fit.support), fit.support)

    @parametrize_textbook
    @pytest.mark.parametrize(("shape", "h"), [((70_000, 2), None), ((9000, 3), 8990)])
    def test_support_is_a_c_step_fixed_point_for_large_n(self, textbook, shape, h):
        X = draw_gaussian(*shape)
        support = fit_mcd_quickly(X, textbook, h=h).support
        assert_array_equal(apply_naive_c_step(X, support), support)


class TestAffineEquivariance:
    """The fit of X A + b is the fit of X, mapped by A and b."""

    @given(tables(scaled=False), rngs)
    def test_mle_is_affine_equivariant(self, X, rng):
        assert_affine_equivariant(fit_mle, X, rng)

    @parametrize_textbook
    @pytest.mark.parametrize("row_range", [(12, 150), (601, 1800)])
    @given(st.data(), rngs, st.booleans())
    def test_mcd_is_affine_equivariant(self, textbook, row_range, data, rng, skewed):
        X = data.draw(tables(row_range, column_range=(1, 8), scaled=False))
        X = np.exp(X / X.std(axis=0)) if skewed else X
        seed = rng.integers(99)
        original, transformed = assert_affine_equivariant(
            lambda X: fit_mcd_quickly(X, textbook, rng=seed), X, rng
        )
        assert_array_equal(original.support, transformed.support)
        assert original.threshold() == pytest.approx(transformed.threshold(), rel=1e-5)

    @pytest.mark.parametrize("shape", [(300, 20), (500, 40)])
    def test_default_mode_is_affine_equivariant_for_large_p(self, shape):
        for rng in map(np.random.default_rng, range(6)):
            assert_affine_equivariant(
                fit_mcd, draw_contaminated(rng, *shape, 0.1, 2)[0], rng
            )

    @pytest.mark.parametrize("kind", ["h + 2 zeros", "most zeros", "lattice"])
    @reduced_examples
    @given(rngs, st.sampled_from([(200, 20), (40, 3), (700, 4)]))
    def test_textbook_mode_is_affine_equivariant_on_tied_data(self, kind, rng, shape):
        X = rng.normal(size=shape)
        (n, p) = shape
        if kind == "lattice":
            X = (3 * X).round()
        else:
            X[: (n + p + 1) // 2 + 2 if kind == "h + 2 zeros" else 9 * n // 10, 0] = 0
        Y = X @ draw_linear_map(rng, p, 3)
        with ignore_exact_fit_warning():
            original, transformed = (
                fit_mcd(Z, textbook=True, starts=5) for Z in (X, Y)
            )
        assert original.rank == transformed.rank
        assert_allclose(transformed.score(Y), original.score(X), rtol=1e-6, atol=1e-9)

    @given(rngs, st.integers(1, 2))
    def test_textbook_mode_is_affine_equivariant_when_determinants_tie(self, rng, p):
        X = rng.permutation(
            np.indices([[12], [5, 4]][p - 1]).reshape(p, -1).T
        )  # a grid
        Y = X @ draw_linear_map(rng, p, 3) + rng.normal(size=p)
        assert_array_equal(
            fit_mcd_quickly(X, True).support, fit_mcd_quickly(Y, True).support
        )


class TestDefaultSearch:
    """The determinant that the default search reaches."""

    def test_default_search_rarely_misses_the_exact_mcd_for_small_n(self):
        assert count_exact_mcd_misses(fit_mcd) <= 1

    # Stackloss is excluded because its tied columns are regularized.
    @pytest.mark.parametrize(("X", "best_log_det"), BEST_KNOWN_LOG_DETS[1:])
    def test_default_search_reaches_the_best_known_determinant(self, X, best_log_det):
        log_dets = [
            compute_log_det(X[fit_mcd(X, rng=seed).support]) for seed in range(5)
        ]
        assert np.median(log_dets) == pytest.approx(best_log_det, abs=1e-6)

    @parametrize_textbook
    @given(
        tables(row_range=(30, 400), column_range=(1, 1)), st.floats(0, 1), st.booleans()
    )
    def test_univariate_mcd_is_exact(self, textbook, X, h_position, tied):
        X = (50 * X / X.std()).round() if tied else X
        n = len(X)
        x = np.sort(X[:, 0])
        h = n // 2 + 1 + int(h_position * (n - n // 2 - 1))
        min_variance = min(x[i : i + h].var() for i in range(n - h + 1))
        support = fit_mcd(X, h=h, starts=1, textbook=textbook).support
        assert X[support].var() == pytest.approx(min_variance, 1e-9, 0)

    @pytest.mark.parametrize(
        ("shape", "margin"),
        [((100, 15), -0.01), ((300, 25), -0.01), ((700, 12), 0), ((6000, 8), 0.001)],
    )
    def test_default_determinant_is_as_low_as_the_textbook(self, shape, margin):
        differences = [
            compute_log_det(X[fit_mcd(X).support])
            - compute_log_det(X[fit_mcd(X, textbook=True).support])
            for X in (draw_gaussian(*shape, seed) for seed in range(3))
        ]
        assert np.mean(differences) < margin

    def test_default_determinant_is_as_low_as_the_textbook_with_several_clusters(self):
        differences = []
        for rng in map(np.random.default_rng, range(30)):
            X = rng.normal(size=(100, 3))
            X[:45] = 0.1 * X[:45] + np.repeat(10 * rng.normal(size=(3, 3)), 15, axis=0)
            default_fit = fit_mcd(X)
            textbook_fit = fit_mcd(X, textbook=True, starts=200)
            differences.append(
                compute_log_det(X[default_fit.support])
                - compute_log_det(X[textbook_fit.support])
            )
        assert np.mean(differences) < 0.005

    @parametrize_textbook
    def test_more_starts_find_lower_determinants(self, textbook):
        def compute_mean_log_det(starts):
            fits = (fit_mcd(X, starts=starts, textbook=textbook) for X in samples)
            return np.mean(
                [
                    compute_log_det(X[fit.support])
                    for X, fit in zip(samples, fits, strict=True)
                ]
            )

        samples = [draw_gaussian(40, 6, seed) for seed in range(8)]
        assert compute_mean_log_det(150) < compute_mean_log_det(1) - 0.02

    @parametrize_textbook
    @given(tables())
    def test_h_equal_to_n_gives_the_mle(self, textbook, X):
        fit = fit_mcd(X, h=len(X), textbook=textbook)
        assert_is_scaled_mle(fit, X)
        assert_is_scaled_mle(fit.raw, X)
        assert fit.inliers.all()


class TestCalibration:
    """Thresholds, p-values and flags: alpha is the false-positive rate."""

    @pytest.mark.parametrize("n", [10**8, 10**12, 10**18, 10**400])
    @pytest.mark.parametrize("float_type", [float, np.float32])
    def test_null_distributions_converge_to_chi_square(self, n, float_type):
        alpha = float_type(0.01)
        expected = pytest.approx(-2 * math.log(0.01), rel=1e-6)
        saved = {**fit_mle(draw_gaussian(9, 2)).to_dict(), "n": n}
        fit = anomaly.from_dict(saved)
        assert anomaly.f_threshold(n, 2, alpha) == expected
        assert anomaly.beta_threshold(n, 2, alpha) == expected
        assert anomaly.chi2_threshold(2, alpha) == expected
        assert fit.threshold(alpha) == expected
        assert fit.pvalue([1, 2]) == pytest.approx(
            np.exp(-fit.score([1, 2]) / 2), rel=1e-5
        )

    @pytest.mark.parametrize("distribution", ["chi2", "f", "beta", "scaled chi2"])
    @given(
        tables(row_range=(100, 150), outlier_fractions=(0,), scaled=False),
        st.floats(-15, -0.1),
    )
    def test_threshold_and_pvalue_are_inverses(self, distribution, X, exponent):
        fit = fit_mcd_quickly(X, True) if distribution == "chi2" else fit_mle(X)
        if distribution == "scaled chi2":
            fit = anomaly.from_dict({**fit.to_dict(), "tail": [3.5, X.shape[1] / 2]})
        alpha = 10**exponent
        options = {"in_sample": distribution == "beta"}
        step = (
            fit.threshold(alpha, **options) ** 0.5 * np.linalg.cholesky(fit.cov)[:, 0]
        )
        X[:3] = fit.mean + np.outer([1, 0.999, 1.001], step)
        assert fit.pvalue(X, **options)[0] == pytest.approx(alpha, rel=1e-5, abs=0)
        assert fit.flag(X, alpha, **options)[1:3].tolist() == [False, True]

    @parametrize_fit_function
    @pytest.mark.parametrize("in_sample", [False, True])
    @given(tables(row_range=(40, 300)), rngs, st.floats(1e-3, 0.5), st.booleans())
    def test_flag_equals_pvalue_below_alpha(
        self, fit_function, in_sample, X, rng, alpha, is_skewed_and_incomplete
    ):
        if is_skewed_and_incomplete:
            X = np.where(rng.random(X.shape) < 0.03, np.nan, np.exp(stats.zscore(X)))
        model = fit_function(X)
        pvalues = model.pvalue(X, in_sample=in_sample)
        assert_array_equal(model.flag(X, alpha, in_sample=in_sample), pvalues < alpha)

    def test_mcd_tests_inliers_in_sample_and_other_rows_out_of_sample(self):
        fit = fit_mcd(HBK)
        n = fit.inliers.sum()
        d = fit.score(HBK)
        beta_pvalues = stats.beta.sf(d / (n - 1), 3 / 2, (n - 4) / 2)
        f_pvalues = stats.f.sf(d * (n - 3) / (3 * (n + 1)), 3, n - 3)
        assert_allclose(
            fit.pvalue(HBK, in_sample=True),
            np.where(fit.inliers, beta_pvalues, f_pvalues),
        )
        assert_allclose(fit.pvalue(HBK), f_pvalues)
        assert fit.threshold(in_sample=True) == anomaly.beta_threshold(n, 3, 0.01)
        assert fit.raw.threshold() == anomaly.chi2_threshold(3, 0.01)
        with pytest.raises(
            ValueError, match="needs the 75 rows that were fitted, got 5"
        ):
            fit.flag(HBK[:5], in_sample=True)

    def test_mcd_thresholds_reproduce_in_sample_flags(self):
        for X in draw_gaussian(50 * 30, 5).reshape(30, 50, 5):
            fit = fit_mcd(X)
            cutoffs = np.where(
                fit.inliers, fit.threshold(0.1, in_sample=True), fit.threshold(0.1)
            )
            assert_array_equal(fit.flag(X, 0.1, in_sample=True), fit.score(X) > cutoffs)

    @pytest.mark.parametrize("row_count", [5, 5000])
    def test_in_sample_rejects_a_different_row_count(self, row_count):
        fit = fit_mle(draw_gaussian(15, 3))
        for method in fit.flag, fit.pvalue:
            with pytest.raises(
                ValueError, match=f"15 rows that were fitted, got {row_count}"
            ):
                method(draw_gaussian(row_count, 3), in_sample=True)

    def test_default_alpha_is_one_percent(self):
        X = draw_gaussian(2000, 2)
        fit = fit_mcd(X)
        assert_array_equal(fit.flag(X), fit.pvalue(X) < 0.01)
        assert_array_equal(outliers(X), fit.pvalue(X, in_sample=True) < 0.01)

    def test_outliers_uses_the_in_sample_distribution(self):
        X = draw_gaussian(20, 4)
        flags = outliers(X, 0.3, h=20)
        assert_array_equal(flags, fit_mle(X).flag(X, 0.3, in_sample=True))
        assert flags.sum() > fit_mle(X).flag(X, 0.3).sum()

    @pytest.mark.parametrize(
        ("n", "p", "replicate_count", "max_ratio"),
        [
            (5, 1, 300, 2.5),
            (12, 10, 200, 2.5),
            (22, 10, 200, 2.5),
            (25, 20, 150, 2.5),
            (42, 20, 100, 2.5),
            (25, 5, 200, 2.5),
            (50, 1, 400, 1.4),
            (50, 5, 200, 1.4),
            (100, 10, 100, 1.4),
            (200, 20, 50, 1.4),
            (1000, 5, 60, 1.15),
        ],
    )
    def test_mcd_false_positive_rate_matches_alpha(
        self, n, p, replicate_count, max_ratio
    ):
        ratios = measure_false_positive_ratios(fit_mcd, n, p, 0.01, replicate_count)
        assert ratios.max() <= max_ratio
        assert n < 10 * p or ratios.min() >= 0.7

    @parametrize_textbook
    def test_mcd_is_consistent_at_the_gaussian(self, textbook):
        fit = fit_mcd_quickly(draw_gaussian(200_000, 2), textbook)
        assert_allclose(fit.cov, np.eye(2), atol=0.015)
        assert_allclose(fit.raw.cov, np.eye(2), atol=0.05)
        assert fit.inliers.mean() == pytest.approx(0.975, abs=0.004)


class TestRobustness:
    """The default fit is bounded for contamination below the breakdown value."""

    @settings(max_examples=10 * settings().max_examples)
    @given(
        rngs,
        st.sampled_from(
            [(100, 0), (300, 0), (1500, 0), (15_000, 0), (60, 30), (150, 40)]
        ),
        st.lists(st.sampled_from(UNIVARIATE_KINDS), min_size=1, max_size=4),
        st.sampled_from(list(CONTAMINATION_PATTERNS)),
        st.floats(0.1, 1),
        st.sampled_from([1e9, 1e30, 1e300]),
    )
    def test_mean_cov_and_threshold_are_bounded_below_breakdown(
        self, rng, dimensions, kinds, contamination, fraction, magnitude
    ):
        n, gaussian_column_count = dimensions
        columns = [draw_columns(kind, rng, n) for kind in kinds]
        X = np.column_stack([*columns, rng.normal(size=(n, gaussian_column_count))])
        p = X.shape[1]
        max_outlier_count = (
            round(n * anomaly.breakdown_value(n, p, compute_default_h(X))) - 1
        )
        # For n > 2000, leave a margin so that the subsamples are also below breakdown.
        outlier_count = max(
            1, int(fraction * max_outlier_count * (0.97 if n > 2000 else 1))
        )
        rows = draw_row_indices(rng, n, outlier_count)
        for j in rng.permutation(p)[: rng.integers(p) + 1]:
            X[rows, j] = CONTAMINATION_PATTERNS[contamination](
                rng, outlier_count, magnitude
            )
        assert_fit_is_bounded(X)

    @reduced_examples
    @given(rngs)
    def test_nearly_equal_values_do_not_collapse_the_regularization(self, rng):
        X = np.c_[rng.normal(size=1000), rng.choice([-1.0, 1], 1000)]
        X[:5, 1] = 1e-70 * rng.normal(size=5)
        X[-200:] = np.c_[1e60 * rng.normal(size=200), np.ones(200)]
        assert_fit_is_bounded(X)

    @pytest.mark.parametrize(
        "n", [*range(10_001, 10_033), 12_001, 19_999, 20_003, 30_001]
    )
    def test_truncation_cutoff_is_bounded_when_half_the_subsample_is_outliers(self, n):
        """The outliers are either clustered, or too dispersed to give an antimode."""
        rng = np.random.default_rng(n)
        x = rng.exponential(size=n)
        outlier_count = n // 2 - 1
        for outlier_values in (
            1e30 * (1 + rng.random(outlier_count)),
            np.geomspace(1e10, 1e60, outlier_count),
        ):
            x[-outlier_count:] = outlier_values
            assert_fit_is_bounded(x)

    @given(
        rngs, st.sampled_from(UNIVARIATE_KINDS), st.sampled_from([1000, 5000, 30_000])
    )
    def test_geometric_sequence_of_outliers_does_not_inflate_the_cutoff(
        self, rng, kind, n
    ):
        X = np.c_[rng.normal(size=n), draw_columns(kind, rng, n)]
        outlier_count = 3 * n // 10
        X[:outlier_count, 0] = np.geomspace(3, 1000, outlier_count)
        fit = fit_mcd(X)
        cutoff = fit.mean[0] + np.sqrt(fit.threshold() * fit.cov[0, 0])
        assert abs(fit.mean[0]) < 1
        assert cutoff < (10 if kind != "log-normal" else 20)

    @pytest.mark.parametrize(
        ("estimator", "count_breakdown_rows"),
        [
            pytest.param(np.mean, lambda n: 1, id="mean"),
            pytest.param(np.var, lambda n: 1, id="variance"),
            pytest.param(np.median, lambda n: (n + 1) // 2, id="median"),
            pytest.param(
                lambda X: stats.trim_mean(X, 0.2),
                lambda n: int(0.2 * n) + 1,
                id="trimmed mean",
            ),
            pytest.param(
                lambda X: np.sort(X, axis=0)[1],
                lambda n: n - 1,
                id="second order statistic",
            ),
            pytest.param(lambda X: 0.0, lambda n: n, id="constant"),
        ],
    )
    @given(tables(row_range=(5, 40), column_range=(1, 1)))
    def test_empirical_breakdown_of_univariate_estimators(
        self, estimator, count_breakdown_rows, X
    ):
        expected = count_breakdown_rows(len(X)) / len(X)
        for Y in X, X / X.std() + 1e9, 0 * X:
            assert anomaly.empirical_breakdown(estimator, Y) == expected

    def test_breakdown_by_implosion_and_by_explosion(self):
        assert anomaly.breakdown_value(20, 3, 10) == 7 / 20
        assert anomaly.breakdown_value(20, 3, 15) == 6 / 20
        breakdown = anomaly.empirical_breakdown(
            lambda X: 1 / np.ptp(X) if np.ptp(X) else np.inf, range(10)
        )
        assert breakdown == 0.9

    @pytest.mark.parametrize(
        "shape", [(21, 1), (21, 2), (101, 4), (3001, 2), (401, 20)]
    )
    def test_default_mode_is_bounded_just_below_breakdown(self, shape):
        (n, p) = shape
        X = draw_gaussian(*shape)
        outlier_count = round(n * anomaly.breakdown_value(n, p, (n + p + 1) // 2)) - 1
        for outlier_rows in X[:outlier_count] + 1e9, np.full((outlier_count, p), 1e9):
            assert abs(fit_mcd(np.r_[outlier_rows, X[outlier_count:]]).mean).max() < 1

    @pytest.mark.parametrize("sign", [-1, 1])
    @pytest.mark.parametrize("shape", [(9000, 3), (30_000, 2), (5000, 10)])
    def test_large_n_tolerates_49_percent_contamination(self, shape, sign):
        """The result holds at any offset, though a subsample may be mostly outliers."""
        for rng in map(np.random.default_rng, range(6)):
            X = rng.normal(size=shape)
            is_outlier = rng.permutation(shape[0]) < 0.49 * shape[0]
            X[is_outlier, 0] += sign * 1e3
            offset = rng.choice([-1e7, 1e7])
            X[:, 0] += offset
            assert abs(fit_mcd(X).mean[0] - offset) < 0.1

    @reduced_examples
    @given(
        tables(row_range=(8, 14), column_range=(1, 3), outlier_fractions=(0,)),
        st.integers(0, 2),
    )
    def test_empirical_breakdown_of_the_mcd_equals_breakdown_value(
        self, X, h_increment
    ):
        n, p = X.shape
        h = compute_default_h(X) + h_increment

        def estimate_mcd(X):
            with ignore_exact_fit_warning():
                raw = fit_mcd(X, h=h, textbook=True, starts=60).raw
            return np.r_[raw.mean, 0 if raw.rank == p else np.inf]

        assert anomaly.empirical_breakdown(estimate_mcd, X) == anomaly.breakdown_value(
            n, p, h
        )

    @given(rngs, st.integers(1, 5))
    def test_influence_is_unbounded_for_the_mle_and_bounded_for_the_mcd(self, rng, p):
        X = rng.normal(size=(200, p))
        direction = rng.choice([-1, 1], p)

        def measure_influence(fit_function, distance):
            return anomaly.empirical_influence(
                lambda X: fit_function(X).cov, X, distance * direction
            )

        for distance in 1e6, 1e100:
            assert abs(measure_influence(fit_mcd, distance)).max() < 100
        assert measure_influence(fit_mle, 1e6)[0, 0] == pytest.approx(1e12, rel=0.01)
        assert anomaly.empirical_influence(len, X, direction, 3) == pytest.approx(203)


class TestMle:
    """fit_mle and the score."""

    @given(tables())
    def test_mle_is_the_sample_mean_and_biased_covariance(self, X):
        fit = fit_mle(X)
        assert_is_scaled_mle(fit, X)
        assert (fit.rank, fit.columns, fit.method) == (X.shape[1], None, "mle")
        assert_allclose(fit.score(X), compute_naive_scores(X, X), rtol=1e-6, atol=1e-9)
        assert fit.score(X).mean() == pytest.approx(X.shape[1], rel=1e-8)

    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("shape", [(100_000, 2), (2500, 70), (150, 130)])
    def test_blockwise_computation_matches_the_definitions(self, shape, order):
        X = np.asarray(draw_gaussian(*shape) + 5, order=order)
        assert_is_scaled_mle(fit_mle(X), X)
        assert_allclose(
            fit_mle(X).score(X), compute_naive_scores(X, X), rtol=1e-8, atol=1e-12
        )
        duplicated = np.c_[X, X[:, 0]]
        assert_allclose(
            fit_mle(duplicated).score(duplicated),
            compute_naive_scores(X, X),
            1e-8,
            1e-12,
        )

    @pytest.mark.parametrize(
        ("name", "max_ratio"), [("fit_mle", 0.25), ("score", 0.25), ("fit_mcd", 2)]
    )
    def test_peak_memory_is_a_bounded_multiple_of_the_input(self, name, max_ratio):
        X = draw_gaussian(300_000, 10)
        call = getattr(fit_mle(X) if name == "score" else anomaly, name)
        tracemalloc.start()
        call(X)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < max_ratio * X.nbytes

    @parametrize_fit_function
    @given(tables(row_range=(30, 150), scaled=False))
    def test_score_is_twice_the_negative_log_density_up_to_a_constant(
        self, fit_function, X
    ):
        model = fit_function(X)
        density = stats.multivariate_normal(model.mean, model.cov)
        expected = 2 * (density.logpdf(model.mean) - density.logpdf(X))
        assert_allclose(model.score(X), expected, rtol=1e-6, atol=1e-8)


class TestMerge:
    """Pooling of MLE fits and tables."""

    @given(tables(), rngs, st.sampled_from([0, 1e9]))
    def test_merge_equals_the_pooled_mle_in_any_order_or_grouping(self, X, rng, offset):
        X = X / X.std(axis=0) + offset
        split_indices = np.sort(rng.choice(range(1, len(X)), 3, replace=False))
        chunks = np.split(X[rng.permutation(len(X))], split_indices)
        parts = [
            fit_mle(chunk) if len(chunk) > X.shape[1] else chunk for chunk in chunks
        ]
        nested = anomaly.merge(np.vstack(chunks[:3]), parts[3])
        for merged in (
            anomaly.merge(*parts),
            anomaly.merge(*parts[::-1]),
            anomaly.merge(nested),
        ):
            assert_is_scaled_mle(merged, X, tolerance=1e-5 if offset else 1e-9)
            assert merged.threshold() == fit_mle(X).threshold()

    def test_merge_finds_the_pooled_rank(self):
        a, b = draw_gaussian(90, 2).T
        X = np.c_[a, b, a + b, np.repeat([0, 1, 5], 30), np.full(90, 0.1)] + 1e6
        merged = anomaly.merge(*map(fit_mle, np.split(X, 3)))
        assert merged.rank == 3
        for part_count in range(2, 90, 7):
            assert anomaly.merge(*np.array_split(X, part_count)).mean[4] == X[0, 4]
        assert_allclose(merged.score(X), fit_mle(X).score(X), rtol=1e-7)

    def test_merge_matches_columns_by_name(self):
        X = draw_gaussian(40, 3)
        first = dict(zip("abc", X[:20].T, strict=True))
        second = dict(zip("cab", X[20:, [2, 0, 1]].T, strict=True))
        merged = anomaly.merge(X[:5], fit_mle(first), second)
        assert merged.columns == ("a", "b", "c")
        assert_is_scaled_mle(merged, np.r_[X[:5], X])

    def test_merge_accepts_parts_too_small_to_fit(self):
        X = draw_gaussian(40, 3)
        assert anomaly.merge(X[:1], X[1:4]).rank == 3
        assert anomaly.merge([1], [2, 3], []).cov == pytest.approx(2 / 3)

    @pytest.mark.parametrize(
        ("make_parts", "message"),
        [
            (lambda X: (X, fit_mcd(X)), "an MCD cannot be merged"),
            (lambda X: (fit_mcd(X).raw,), "an MCD cannot be merged"),
            (lambda X: (round_trip_json(fit_mcd(X)),), "an MCD cannot be merged"),
            (lambda X: (X, X[:, :2]), "equal widths, got 3 and 2 columns"),
            (
                lambda X: [
                    dict(zip(names, X.T, strict=True)) for names in ("abc", "abd")
                ],
                "column names.*'c'.*'d'",
            ),
            (lambda X: (), "must not be empty, got 0 rows"),
            (lambda X: (X[:1], X[1:3]), "at least 4 rows for 3 columns, got 3"),
        ],
    )
    def test_merge_rejects_incompatible_parts(self, make_parts, message):
        parts = make_parts(draw_gaussian(40, 3))
        with pytest.raises(ValueError, match=message):
            anomaly.merge(*parts)

    @pytest.mark.parametrize(
        "make_parts",
        [
            pytest.param(lambda X, extreme: (X, extreme), id="two tables"),
            pytest.param(lambda X, extreme: (fit_mle(X), extreme), id="fit and table"),
            pytest.param(lambda X, extreme: (np.r_[X, extreme],), id="one table"),
            pytest.param(lambda X, extreme: (*X[:9, None], extreme), id="single rows"),
        ],
    )
    def test_merge_rejects_rank_loss_by_absorption(self, make_parts):
        parts = make_parts(draw_gaussian(100, 3), [[1e20] * 3])
        with pytest.raises(ValueError, match="lost in rounding"):
            anomaly.merge(*parts)

    def test_merge_checks_the_row_count_before_allocating_the_covariance(self):
        with pytest.raises(ValueError, match="rows for 50000 columns, got 3"):
            anomaly.merge(draw_gaussian(3, 50_000))  # its covariance would take 20 GB


class TestMcdOptions:
    """The attributes of an MCD, and the h and rng arguments."""

    @parametrize_textbook
    @given(tables())
    def test_fits_are_scaled_mles_of_the_support_and_the_inliers(self, textbook, X):
        fit = fit_mcd_quickly(X, textbook)
        (n, p) = X.shape
        fraction = len(fit.support) / n
        assert_is_scaled_mle(
            fit.raw, X[fit.support], anomaly.consistency_factor(p, fraction)
        )
        # For small n - p, the default mode returns the MLE if it trims no row.
        is_mle = fit.n == n < 20 and np.allclose(
            fit.cov, compute_moments(X)[1], rtol=1e-6, atol=0
        )
        factor = 1 if is_mle else anomaly.consistency_factor(p, 0.975)
        assert_is_scaled_mle(fit, X[fit.inliers], factor)

    @parametrize_textbook
    def test_seed_determines_the_fit(self, textbook):
        X = draw_gaussian(1500, 12)

        def find_support(**options):
            return tuple(fit_mcd(X, starts=1, textbook=textbook, **options).support)

        assert (
            find_support()
            == find_support(rng=0)
            == find_support(rng=np.random.default_rng(0))
        )
        assert len({find_support(rng=seed) for seed in range(8)}) > 1

    @pytest.mark.parametrize("X", [SETOSA, HBK, np.c_[HBK, HBK.sum(axis=1)]])
    def test_h_accepts_a_count_or_a_fraction(self, X):
        default = fit_mcd(X)
        n = len(X)
        for h in len(default.support), np.int64(len(default.support)), 0.5:
            assert fit_mcd(X, h=h).to_dict() == default.to_dict()
        for h, expected_size in (
            (40, 40),
            (0.8, 4 * n // 5),
            (np.float32(0.8), 4 * n // 5),
            (1.0, n),
        ):
            assert len(fit_mcd(X, h=h).support) == expected_size

    @pytest.mark.parametrize("n", [1000, 30_000])
    def test_larger_h_includes_a_second_population(self, n):
        X, outlier_count = draw_contaminated(np.random.default_rng(0), n, 3, 0.35, 3)
        assert outliers(X)[:outlier_count].all()
        assert outliers(X, h=0.75).mean() < 0.03
        assert fit_mcd(X, h=0.99).n >= 0.99 * n


class TestDetection:
    """Recall of injected outliers among Gaussian rows."""

    @pytest.mark.parametrize(
        ("n", "p", "fraction", "shift_in_radii", "replicate_count"),
        [
            (100, 2, 0.25, 2, 30),
            (1000, 2, 0.25, 1.5, 10),
            (20_000, 2, 0.25, 1.5, 3),
            (1000, 2, 0.4, 2, 10),
            (100, 2, 0.4, 3, 30),
            (200, 10, 0.4, 3, 10),
            (5000, 5, 0.05, 1.3, 3),
            (1000, 20, 0.3, 1.3, 10),
            (400, 20, 0.3, 3.5, 10),
            (400, 40, 0.3, 3.5, 20),
            (2000, 60, 0.2, 3.5, 3),
            (10_000, 40, 0.3, 3.5, 2),
        ],
    )
    def test_shifted_cluster_is_detected(
        self, n, p, fraction, shift_in_radii, replicate_count
    ):
        rng = np.random.default_rng(0)
        cases = [
            draw_contaminated(rng, n, p, fraction, shift_in_radii)
            for _ in range(replicate_count)
        ]
        assert (
            np.mean([outliers(X)[:outlier_count].mean() for X, outlier_count in cases])
            >= 0.8
        )

    @pytest.mark.parametrize(
        ("n", "p", "fraction", "scale"),
        [(2000, 5, 0.1, 3), (2000, 5, 0.3, 4), (9000, 10, 0.2, 2.5)],
    )
    def test_scattered_outliers_are_detected(self, n, p, fraction, scale):
        X = draw_gaussian(n, p)
        outlier_count = int(fraction * n)
        X[:outlier_count] *= scale
        assert outliers(X)[:outlier_count].mean() > 0.8

    @given(
        rngs, st.integers(2, 25), st.floats(0.1, 0.4), st.sampled_from([0, 0.01, 0.1])
    )
    def test_concentrated_distant_cluster_is_detected(self, rng, p, fraction, scale):
        X = rng.normal(size=(1000, p))
        outlier_count = int(1000 * fraction)
        X[:outlier_count] = scale * X[:outlier_count] + rng.choice(
            [-1, 1], p
        ) * rng.uniform(10, 999)
        assert_detects_outliers(X @ draw_linear_map(rng, p, 10), outlier_count)

    @given(rngs)
    def test_two_concentrated_distant_clusters_are_detected(self, rng):
        X = rng.normal(size=(1000, 15))
        X[:360] = 0.01 * X[:360] + np.repeat(30 * rng.normal(size=(2, 15)), 180, axis=0)
        assert_detects_outliers(X, 360)

    def test_cluster_that_random_starts_miss_is_detected_for_small_n_over_p(self):
        draws = draw_gaussian(40 * 150, 30).reshape(40, 150, 30)
        draws[:, :52] += 20
        assert np.mean([outliers(X)[:52].mean() for X in draws]) > 0.8

    @pytest.mark.parametrize(("n", "p"), [(4, 1), (5, 2), (6, 3), (8, 2), (12, 10)])
    def test_mcd_detects_a_gross_error_as_often_as_the_mle_for_tiny_n(self, n, p):
        draws = draw_gaussian(100 * n, p).reshape(100, n, p)
        draws[:, 0, 0] = 75
        mcd_recall = np.mean([outliers(X)[0] for X in draws])
        mle_recall = np.mean([fit_mle(X).flag(X, in_sample=True)[0] for X in draws])
        assert mle_recall > 0.2
        assert mcd_recall >= mle_recall - 0.02

    def test_published_outliers_are_flagged(self):
        assert outliers(HBK, 0.025).nonzero()[0].tolist() == list(range(14))
        assert outliers(WOOD, 0.025)[[3, 5, 7, 18]].all()
        assert outliers([10, 11, 12, 13, 40]).tolist() == [False] * 4 + [True]

    @pytest.mark.parametrize("period", [3, 4, 5, 10])
    @pytest.mark.parametrize("cycle_count", [4000, 5000, 10_000])
    def test_periodic_outliers_are_detected_for_large_n(self, period, cycle_count):
        X = draw_gaussian(cycle_count * period, 2)
        X[::period] += 8
        flags = outliers(X).reshape(-1, period)
        assert flags[:, 0].all()
        assert 0.007 < flags[:, 1:].mean() < 0.013

    @parametrize_textbook
    @pytest.mark.parametrize("n", [700, 5000])
    def test_sorted_outliers_are_detected(self, textbook, n):
        X, outlier_count = draw_contaminated(np.random.default_rng(n), n, 4, 0.35, 3)
        assert outliers(X, textbook=textbook, starts=100)[:outlier_count].all()
        assert outliers(X[::-1], textbook=textbook, starts=100)[-outlier_count:].all()


class TestNonGaussianData:
    """Swamping and masking in tied, skewed and heavy-tailed data."""

    @pytest.mark.parametrize(
        "kind",
        [
            "exponential, 30% zeros",
            "exponential, 50% zeros",
            "exponential, 90% zeros",
            "65% zeros and 3 Gaussians",
            "Poisson(0.1)",
            "4 Poisson(0.3) columns",
            "10 Likert items",
            "2 Gaussians and one-hot",
            "25% duplicate rows",
            "60% duplicate rows",
            "Gaussian and sum with zeros",
            "5 rounded correlated columns",
            "rounded sum",
            "Gaussian and float32 sum",
            "log-normal",
            "5 log-normal columns",
            "multivariate t(3)",
        ],
    )
    @reduced_examples
    @given(rngs, st.sampled_from([1200, 3000, 12_000]))
    def test_non_gaussian_data_has_few_false_positives_and_gross_errors_are_detected(
        self, kind, rng, n
    ):
        X = draw_columns(kind, rng, n)
        gross_errors = X[:5, 0] + 30 * X[:, 0].std()
        X[:5, 0] = gross_errors.astype(np.float32)
        # On skewed data the false-positive rate is several times alpha.
        assert_detects_outliers(X, 5, min_recall=1, max_false_positive_rate=0.12)

    @reduced_examples
    @given(rngs)
    def test_log_transform_restores_the_nominal_rate(self, rng):
        latent_scale = rng.lognormal(0, 0.5, (3000, 1))
        X = latent_scale ** [1, 2, 3] * rng.lognormal(0, 0.1, (3000, 3))
        assert 0.03 < outliers(X).mean() < 0.25
        assert outliers(np.log(X)).mean() < 0.02

    @given(rngs, st.floats(0.2, 0.9), st.integers(0, 3))
    def test_any_zero_fraction_gives_few_false_positives(
        self, rng, fraction, gaussian_column_count
    ):
        X = np.c_[
            draw_sparse_exponential(rng, 2000, fraction),
            rng.normal(size=(2000, gaussian_column_count)),
        ]
        assert outliers(X).mean() < 0.12

    def test_setosa_has_full_rank_and_few_false_positives(self):
        fit = fit_mcd(SETOSA)
        assert fit.rank == 4
        assert fit.flag(SETOSA, in_sample=True).mean() < 0.1
        assert fit.flag([5, 3.4, 1.5, 1.2])

    @pytest.mark.parametrize(
        "kind",
        [
            "exponential, 50% zeros",
            "4 Poisson(0.3) columns",
            "rounded sum",
            "10 Likert items",
        ],
    )
    @pytest.mark.parametrize(
        ("scale", "offset"), [(-1, 0), (1e-30, 0), (0.1, 0.7), (1e9, 0)]
    )
    def test_flags_on_tied_data_are_stable_under_scale_and_sign(
        self, kind, scale, offset
    ):
        X = draw_columns(kind, np.random.default_rng(0), 900)
        assert (outliers(X * scale + offset) != outliers(X)).mean() < 0.01

    @pytest.mark.parametrize("p", [1, 10])
    def test_flags_are_stable_as_tied_rows_are_added(self, p):
        X = draw_gaussian(1000, p)
        flags = []
        for tied_count in range(0, 900, 15):
            X[:tied_count] = 0
            flags.append(outliers(X))
        assert np.mean(flags, axis=1).max() < 0.06
        assert np.diff(flags, axis=0).mean(axis=1).max() < 0.05

    @pytest.mark.parametrize("df", [5, 7, 10])
    def test_flags_are_stable_as_heavy_tailed_rows_are_added(self, df):
        """These degrees of freedom are near the threshold of the normality tests."""
        rng = np.random.default_rng(0)
        X = stats.multivariate_t(shape=np.eye(4), df=df).rvs(1800, rng)
        counts = [outliers(X[:n]).sum() for n in range(1700, 1760)]
        assert abs(np.diff(counts)).max() < 0.015 * 1700

    @given(rngs, st.sampled_from(UNIVARIATE_KINDS))
    def test_independent_column_does_not_mask_scattered_outliers(self, rng, kind):
        X = rng.normal(size=(1000, 2))
        X[:150] *= 10
        is_extreme = np.hypot(*X.T) > (
            12 if kind in ("log-normal", "exponential, 70% zeros") else 8
        )
        assert (
            outliers(np.c_[X, draw_columns(kind, rng, 1000)])[is_extreme].mean() > 0.95
        )

    @given(rngs)
    def test_scattered_third_is_detected_in_ordinal_data_with_mode_one(self, rng):
        X = 1 + rng.poisson(0.5, (700, 9)) * rng.integers(0, 3, (700, 1))
        X[:240] = rng.integers(1, 11, (240, 9))
        assert_detects_outliers(X, 240, min_recall=0.9, max_false_positive_rate=0.1)

    @pytest.mark.parametrize(
        ("kind", "sentinel"),
        [
            ("exponential, 90% zeros", -9999),
            ("Poisson(0.1)", 999),
            ("4 Poisson(0.3) columns", 999),
            ("5 log-normal columns", 999),
        ],
    )
    @reduced_examples
    @given(rngs, st.sampled_from([0.02, 0.1, 0.3]))
    def test_sentinel_value_is_detected(self, kind, sentinel, rng, fraction):
        X = draw_columns(kind, rng, 2000)
        outlier_count = int(2000 * fraction)
        X[:outlier_count, 0] = sentinel
        assert_detects_outliers(
            X, outlier_count, min_recall=1, max_false_positive_rate=0.12
        )

    @pytest.mark.parametrize(
        "kind", ["Gaussian, 40% zeros", "binary, 2% ones", "binary, 50% ones"]
    )
    @reduced_examples
    @given(rngs, st.sampled_from([0.1, 0.3]))
    def test_tied_column_does_not_mask_a_cluster_in_other_columns(
        self, kind, rng, fraction
    ):
        X, outlier_count = draw_contaminated(rng, 1500, 3, fraction, 2.4)
        X = np.c_[X, draw_columns(kind, rng, 1500)]
        assert_detects_outliers(X, outlier_count, max_false_positive_rate=0.06)

    @reduced_examples
    @given(rngs, st.sampled_from([(0.05, 3), (0.1, 3), (0.3, 2.4)]))
    def test_skewed_column_does_not_mask_a_distant_or_large_cluster(self, rng, cluster):
        assert_detects_outliers(
            *draw_with_skewed_column(rng, *cluster), max_false_positive_rate=0.06
        )

    def test_skewed_column_rarely_masks_a_closer_cluster(self):
        rng = np.random.default_rng(0)
        draws = [draw_with_skewed_column(rng, 0.1, 2.4) for _ in range(50)]
        assert (
            np.mean([outliers(X)[:outlier_count].mean() for X, outlier_count in draws])
            > 0.9
        )

    def test_distant_cluster_in_binary_columns_is_detected(self):
        X = 1.0 * (draw_gaussian(2000, 20) > 0.85)
        X[:500] += 10
        assert_detects_outliers(X, 500)


class TestScaledChiSquareTail:
    """The moment-matched g chi2(k) null distribution for non-Gaussian inliers."""

    def test_tail_false_flags_a_heavy_tail(self):
        X = stats.multivariate_t(shape=np.eye(5), df=3).rvs(
            2000, np.random.default_rng(0)
        )
        default = fit_mcd(X)
        gaussian = fit_mcd(X, tail=False)
        d = gaussian.score(X)
        assert default.tail is not None
        assert gaussian.tail is None
        assert_array_equal(
            gaussian.flag(X), d > anomaly.f_threshold(gaussian.n, 5, 0.01)
        )
        assert outliers(X, tail=False).sum() > 1.5 * outliers(X).sum()

    def test_antimode_separates_a_cluster_from_skewed_inliers(self):
        def measure_recall(seed):
            X = draw_gaussian(1000, 4, seed)
            X[:200, 0] += 7
            X[:, 1] = np.exp(X[:, 1])
            return outliers(X)[:200].mean()

        assert np.median([measure_recall(seed) for seed in range(11)]) > 0.97

    @pytest.mark.parametrize("shape", [(100, 1), (300, 3), (1000, 10)])
    def test_tail_rarely_changes_the_threshold_for_gaussian_data(self, shape):
        draws = [draw_gaussian(*shape, seed) for seed in range(50)]
        ratios = [
            fit_mcd(X).threshold() / fit_mcd(X, tail=False).threshold() for X in draws
        ]
        assert np.mean(np.array(ratios) > 1.05) <= 0.06

    @given(rngs, st.integers(1, 5))
    def test_tail_matches_the_mean_and_variance_of_the_scores(self, rng, p):
        X = rng.beta(0.8, 2, (3000, p))  # strongly skewed, and bounded
        fit = fit_mcd(X)
        g, k = fit.tail
        d = fit.score(X)
        gaussian = anomaly.from_dict({**fit.to_dict(), "tail": None})
        expected = np.maximum(stats.chi2.sf(d / g, k), gaussian.pvalue(X))
        assert (g * k, 2 * g * g * k) == pytest.approx((d.mean(), d.var()), rel=0.1)
        assert_allclose(fit.pvalue(X), expected)
        assert f"null={g:.3g}*chi2({k:.3g})" in repr(fit)

    @pytest.mark.parametrize("p", [1, 4, 12])
    def test_tail_determines_the_inliers(self, p):
        X = np.random.default_rng(0).exponential(size=(5000, p))
        fit = fit_mcd(X)
        assert 0.93 < fit.inliers.mean() < 0.99
        assert fit.score(X)[fit.inliers].max() == pytest.approx(
            fit.threshold(0.025), 0.3
        )

    def test_tail_is_calibrated_out_of_sample(self):
        rng = np.random.default_rng(0)
        fit = fit_mcd(rng.exponential(size=(3000, 4)))
        Y = rng.exponential(size=(20_000, 4))
        assert 0.005 < fit.flag(Y).mean() < 0.05
        Y[:, :2] = np.nan
        assert 0.005 < fit.flag(Y).mean() < 0.05

    def test_skewed_data_with_large_p_has_no_spurious_antimode(self):
        draws = np.random.default_rng(0).lognormal(0, 0.7, (10, 300, 50))
        assert np.mean([outliers(X) for X in draws]) < 0.05


class TestTies:
    """A frequent value is not an outlier, and a rare value is."""

    @settings(max_examples=5 * settings().max_examples)
    @given(uncontaminated_tables(min_rows_per_column=10))
    def test_mixed_columns_have_few_false_positives_and_12_sd_is_detected(self, X):
        assert outliers(X).mean() <= 0.1
        X[:2, 0] = 12, -12
        assert outliers(X)[:2].all()

    @settings(max_examples=2 * settings().max_examples)
    @given(
        uncontaminated_tables(min_rows_per_column=15, max_column_count=12),
        rngs,
        st.sampled_from([0.02, 0.1]),
    )
    def test_incomplete_mixed_columns_have_few_false_positives_and_12_sd_is_detected(
        self, X, rng, missing_fraction
    ):
        X = mask_at_random(X, rng, missing_fraction)
        X[:2, 0] = 12, -12
        with ignore_exact_fit_warning():
            assert_detects_outliers(X, 2, min_recall=1, max_false_positive_rate=0.1)

    @settings(max_examples=10 * settings().max_examples)
    @given(uncontaminated_tables(min_rows_per_column=1.6), rngs, st.floats(0, 0.7))
    def test_every_gross_error_is_detected(self, X, rng, fraction):
        n, p = X.shape
        outlier_count = 1 + int(fraction * ((n - p - 1) // 2 - 1))
        indices = draw_row_indices(rng, n, outlier_count)
        shifts = (
            10 ** rng.uniform(2, 6) * np.r_[1, rng.random(p - 1) < rng.choice([0, 0.3])]
        )
        shifted = X[indices] + shifts
        scattered = X[indices] + shifts * rng.choice(
            [-3, -2, -1, 1, 2, 3], (outlier_count, p)
        )
        X[indices] = [shifted, scattered, shifted[0]][rng.integers(3)]
        with ignore_exact_fit_warning():
            assert outliers(X)[indices].all()

    @pytest.mark.parametrize(
        ("n", "p", "outlier_count"), [(60, 25, 3), (60, 30, 1), (80, 45, 8)]
    )
    @pytest.mark.parametrize("distance", [50, 1000])
    def test_few_gross_errors_are_detected_for_large_p(
        self, n, p, outlier_count, distance
    ):
        draws = draw_gaussian(15 * n, p).reshape(15, n, p)
        draws[:, :outlier_count, :8] += distance
        assert all(outliers(X)[:outlier_count].all() for X in draws)

    @pytest.mark.parametrize(
        "kind",
        [
            "N(10, 4), 60% zeros",
            "N(10, 4), 90% zeros",
            "log1p with zeros",
            "3 binary columns, 5% ones",
            "binary, 3 imputed values",
        ],
    )
    @given(rngs, st.sampled_from([1000, 5000]), st.sampled_from([0, 2]))
    def test_frequent_value_is_not_flagged(self, kind, rng, n, gaussian_column_count):
        X = np.c_[
            draw_columns(kind, rng, n), rng.normal(size=(n, gaussian_column_count))
        ]
        assert outliers(X).mean() < 0.025

    @pytest.mark.parametrize("p", [3, 30, 60])
    @pytest.mark.parametrize("duplicate_fraction", [0.48, 0.53, 0.7])
    def test_duplicate_rows_cause_no_swamping_or_masking(self, p, duplicate_fraction):
        for seed in range(3):
            X = draw_gaussian(2000, p, seed)
            X[-int(2000 * duplicate_fraction) :] = X[-1]
            X[:3, 0] = 11
            assert_detects_outliers(X, 3, min_recall=1, max_false_positive_rate=0.025)

    @given(rngs, st.sampled_from([1000, 3000, 30_000]))
    def test_rare_value_is_flagged(self, rng, n):
        indicator = np.arange(n) < 0.003 * n
        assert_detects_outliers(
            np.c_[rng.normal(size=(n, 2)), indicator],
            indicator.sum(),
            min_recall=1,
            max_false_positive_rate=0.02,
        )
        X = np.c_[rng.normal(size=(n, 2)), rng.random(n) < 0.05].astype(float)
        X[:3, 2] = 3
        assert_detects_outliers(X, 3, min_recall=1, max_false_positive_rate=0.02)

    @reduced_examples
    @given(rngs)
    def test_many_one_hot_levels_mask_no_gross_error_or_all_zero_row(self, rng):
        X = np.c_[rng.normal(size=(2000, 2)), draw_one_hot(rng, 2000, 50)]
        X[:20, 0] = 12
        X[20, 2:] = 0
        with ignore_exact_fit_warning():
            assert_detects_outliers(X, 21, min_recall=1)

    @given(rngs, st.sampled_from([0.3, 0.65, 0.9]), st.permutations(range(3)))
    def test_sum_with_a_zero_inflated_summand_is_an_exact_fit(
        self, rng, zero_fraction, order
    ):
        X = make_sum_columns(
            rng.normal(size=1000), draw_sparse_exponential(rng, 1000, zero_fraction)
        )
        X = X * [1, rng.choice([1, 0.2, -4]), 1] + rng.choice(
            [0, 7], 3
        )  # rescale and shift
        assert fit_mcd(X[:, order]).rank == 2
        X[:30, 2] += 20
        fit, message = fit_with_exact_fit_warning(X[:, order])
        assert "970 of 1000 rows satisfy" in message
        assert fit.flag(X[:, order], in_sample=True).mean() < 0.1

    @given(rngs, st.sampled_from([1, 50, 400]))
    def test_sum_column_changes_flags_only_where_it_is_violated(
        self, rng, outlier_count
    ):
        X = draw_zero_inflated_sum(rng, 2000).round(2)
        sum_index = X.mean(axis=0).argmax()
        summands = np.delete(X, sum_index, axis=1)
        X[:, sum_index] = summands.sum(axis=1)
        assert (outliers(X) != outliers(summands)).mean() < 0.01
        X[:outlier_count, sum_index] += rng.choice([-2, 1, 5], outlier_count)
        flags = fit_with_exact_fit_warning(X)[0].flag(X, in_sample=True)
        assert flags[:outlier_count].all()
        assert flags[outlier_count:].mean() < outliers(summands).mean() + 0.02

    @pytest.mark.parametrize("zero_fraction", [0, 0.65])
    @pytest.mark.parametrize("quantize", [lambda X: X.round(2), np.float32])
    def test_separately_rounded_sum_gives_few_false_positives(
        self, zero_fraction, quantize
    ):
        rng = np.random.default_rng(0)
        summand = rng.gamma(4, 1, 2000) * (rng.random(2000) > zero_fraction)
        assert (
            outliers(quantize(make_sum_columns(rng.gamma(9, 2, 2000), summand))).mean()
            < 0.03
        )

    @pytest.mark.parametrize("n", [200, 30_000])
    @pytest.mark.parametrize("rare_count", [2, 3])
    def test_rare_value_confined_to_outliers_is_an_exact_fit(self, n, rare_count):
        X, outlier_count = draw_contaminated(np.random.default_rng(0), n, 3, 0.1, 4)
        X = np.c_[X, np.arange(n) < rare_count, np.full(n, 7)]
        fit, message = fit_with_exact_fit_warning(X)
        assert f"{n - rare_count} of {n} rows satisfy x[3] = 0;" in message
        assert not fit.inliers[:outlier_count].any()
        assert round_trip_json(fit).rank == 3
        assert_array_equal(fit.score([[0, 0, 0, 9, 7], [0, 0, 0, 0, 7.1]]), np.inf)

    @pytest.mark.parametrize("nonzero_fraction", [0.1, 0.3, 0.65])
    @pytest.mark.parametrize(
        ("value", "duplicate_count"), [(0, 200), (0, 450), (10, 200)]
    )
    def test_duplicate_rows_beside_a_zero_inflated_column_cause_no_swamping(
        self, nonzero_fraction, value, duplicate_count
    ):
        rng = np.random.default_rng(0)
        amounts = zero_inflate(rng, rng.normal(10, 2, 1000), nonzero_fraction)
        X = np.c_[rng.normal(size=1000), amounts]
        X[-duplicate_count:] = 0, value
        X[:3, 0] = 12
        assert_detects_outliers(X, 3, min_recall=1, max_false_positive_rate=0.03)

    def test_variance_is_inflated_only_for_a_near_constant_column(self):
        X = np.c_[
            draw_gaussian(4000, 1), np.arange(4000) % 20 == 0, np.arange(4000) % 7 < 3
        ]
        fit = fit_mcd(X)
        uninflated = X[fit.inliers].var(axis=0) * anomaly.consistency_factor(3, 0.975)
        gaussian, rare, balanced = fit.cov.diagonal() / uninflated
        assert (gaussian, balanced) == pytest.approx((1, 1), rel=0.01)
        assert 2 < rare < 3.01
        assert_is_scaled_mle(fit_mcd(X, h=4000), X)

    @pytest.mark.parametrize(
        ("zero_fraction", "duplicate_count"), [(0.35, 300), (0.65, 400), (0.8, 500)]
    )
    def test_duplicate_rows_do_not_hide_the_mode_of_a_zero_inflated_column(
        self, zero_fraction, duplicate_count
    ):
        rng = np.random.default_rng(0)
        amounts = zero_inflate(rng, rng.normal(10, 2, 1000), 1 - zero_fraction)
        X = np.c_[rng.normal(size=1000), amounts]
        X[-duplicate_count:] = 0, 10
        X[:3, 1] = 80
        flags = outliers(X)
        assert flags[:3].all()
        assert flags[3:].mean() < 0.05


class TestBinaryAndNearConstantColumns:
    """A binary column is a covariate, and one or two rows are never a category."""

    @pytest.mark.parametrize("group_fraction", [0.1, 0.3, 0.5])
    @pytest.mark.parametrize("effect", [3, 5, -8])
    @pytest.mark.parametrize("order", [[0, 1], [1, 0]])
    def test_group_effect_causes_no_swamping_or_masking(
        self, group_fraction, effect, order
    ):
        X = draw_with_group_effect(
            np.random.default_rng(0), 1000, group_fraction, effect
        )
        X[:5, 1] += 12
        assert_detects_outliers(
            X[:, order], 5, min_recall=1, max_false_positive_rate=0.025
        )

    def test_balanced_groups_do_not_raise_the_threshold(self):
        is_member = np.arange(1000) % 2
        for seed in range(20):
            a, b = draw_gaussian(2, 1000, seed)
            fit = fit_mcd(np.c_[a, is_member, b + 6.5 * is_member])
            assert fit.threshold() < 1.5 * stats.chi2.isf(0.01, 3)
            rows = [[10, 0, 0], [0, 0, 6.5], [0, 1, 0], [0, 0, 0], [0, 1, 6.5]]
            assert fit.flag(rows).tolist() == [True, True, True, False, False]

    @pytest.mark.parametrize("rare_values", [[5000], [4], [5000, 5000], [-1, 6]])
    def test_one_or_two_non_modal_values_are_flagged_at_any_length(self, rare_values):
        for n in [*range(6, 42), 1000, 30_000]:
            x = [5] * (n - len(rare_values)) + rare_values
            with pytest.warns(anomaly.ExactFitWarning, match=r"x\[0\] = 5;"):
                assert_array_equal(outliers(x), np.not_equal(x, 5))

    @pytest.mark.parametrize("n", [30, 1000, 30_000])
    @pytest.mark.parametrize("sentinel_count", [1, 2])
    def test_sentinel_gives_a_constant_column_no_scale(self, n, sentinel_count):
        X = np.c_[draw_gaussian(n, 1), np.full(n, 5.0)]
        X[:sentinel_count, 1] = -9999
        fit, message = fit_with_exact_fit_warning(X)
        assert f"{n - sentinel_count} of {n} rows satisfy x[1] = 5;" in message
        assert (fit.rank, fit.mean[1], fit.cov[1, 1]) == (1, 5, 0)
        assert_array_equal(np.isinf(fit.score(X)), X[:, 1] != 5)
        assert fit.flag([[0, 1000], [9, 5], [0, 5]]).tolist() == [True, True, False]

    def test_three_sentinels_make_a_constant_column_binary(self):
        X = np.c_[draw_gaussian(1000, 1), np.full(1000, 5.0)]
        X[:3, 1] = -9999
        assert fit_mcd(X).rank == 2
        assert_detects_outliers(X, 3, min_recall=1, max_false_positive_rate=0.025)

    def test_sentinel_rows_are_flagged_with_few_rows_and_many_constant_columns(self):
        X = np.c_[np.random.default_rng(0).poisson(4, (16, 6)), np.ones((16, 7))]
        X[:3] = -999
        with ignore_exact_fit_warning():
            assert np.flatnonzero(outliers(X)).tolist() == [0, 1, 2]

    def test_chance_ties_in_phosphor_do_not_move_the_support(self):
        optimum = find_exact_mcd(PHOSPHOR, compute_default_h(PHOSPHOR))
        assert compute_log_det(PHOSPHOR[optimum]) == pytest.approx(6.668, abs=1e-3)
        for seed in range(5):
            assert_array_equal(fit_mcd(PHOSPHOR, rng=seed).support, optimum)

    def test_one_tied_pair_rarely_moves_the_support_from_the_optimum(self):
        miss_count = 0
        for seed in range(40):
            X = draw_gaussian(14, 2, seed)
            X[1, 0] = X[0, 0]
            optimum = find_exact_mcd(X, compute_default_h(X))
            miss_count += not np.array_equal(fit_mcd(X).support, optimum)
        assert miss_count <= 2


class TestScaleAndExtremeValues:
    """Numerical accuracy at any scale, at any offset and with extreme values."""

    @parametrize_fit_function
    @given(unscaled_tables, rngs, st.sampled_from([9, 200]))
    def test_scores_are_scale_invariant(self, fit_function, X, rng, max_exponent):
        expected = fit_function(X).score(X)
        for Y in (
            X * 10.0 ** rng.integers(-max_exponent, max_exponent + 1, X.shape[1]),
            X * 1e-5,
        ):
            assert_allclose(fit_function(Y).score(Y), expected, rtol=1e-6, atol=1e-9)

    @parametrize_fit_function
    @given(unscaled_tables)
    def test_scores_are_translation_invariant(self, fit_function, X):
        Y = X + 1e9
        X = Y - 1e9  # with the same rounding error as Y
        assert_allclose(
            fit_function(Y).score(Y), fit_function(X).score(X), rtol=1e-4, atol=1e-4
        )

    @parametrize_fit_function
    def test_scores_are_scale_invariant_for_large_p(self, fit_function):
        X = draw_gaussian(400, 40)
        assert_allclose(
            fit_function(X * 1e5).score(X * 1e5), fit_function(X).score(X), rtol=1e-8
        )

    @parametrize_fit_function
    @given(
        rngs, st.integers(20, 900), st.integers(1, 5), st.sampled_from([1e300, -1e10])
    )
    def test_one_extreme_element_is_flagged(self, fit_function, rng, n, p, value):
        X = rng.normal(size=(n + 10 * p, p))
        i = rng.integers(n)
        X[i, rng.integers(p)] = value
        model = fit_function(X)
        assert model.rank == p
        assert model.flag(X, in_sample=True)[i]
        if fit_function is fit_mle:
            assert model.score(X).mean() == pytest.approx(p)
        else:
            assert i not in model.support
            assert abs(model.cov).max() < 4

    @parametrize_textbook
    @pytest.mark.parametrize("magnitude", [1e12, 1e14, 1e30, 1e300])
    @reduced_examples
    @given(
        gaussian_tables,
        rngs,
        st.sampled_from(["point mass", "shifted", "scattered", "one column"]),
    )
    def test_forty_percent_gross_errors_are_excluded(
        self, textbook, magnitude, X, rng, kind
    ):
        X = X[:200, :3]
        p = X.shape[1]
        outlier_count = int(0.4 * len(X))
        X[:outlier_count] = {
            "point mass": magnitude,
            "shifted": X[:outlier_count] + magnitude,
            "scattered": magnitude * rng.normal(size=(outlier_count, p)),
            "one column": np.eye(p)[0] * magnitude,
        }[kind]
        # The constant columns are ties, which textbook mode may fit exactly.
        assume(kind != "one column" or not textbook)
        fit = fit_mcd(X, textbook=textbook, starts=80)
        assert fit.flag(X, in_sample=True)[:outlier_count].all()
        assert fit.support.min() >= outlier_count
        assert not fit.inliers[:outlier_count].any()
        assert fit.inliers[outlier_count:].mean() > 0.8

    @parametrize_textbook
    @pytest.mark.parametrize("scale", [1e-200, 1e200])
    def test_univariate_support_is_scale_invariant(self, textbook, scale):
        x = np.r_[draw_gaussian(60, 1)[:, 0], np.full(30, 1e90)]
        support = fit_mcd(x * scale, textbook=textbook).support
        assert_array_equal(support, fit_mcd(x, textbook=textbook).support)

    def test_distant_clusters_are_excluded_for_large_p(self):
        X = draw_gaussian(600, 30)
        X[:270] += 1e12 * np.repeat(draw_gaussian(9, 30, seed=1), 30, axis=0)
        assert fit_mcd(X, starts=1).support.min() >= 270

    @given(gaussian_tables)
    def test_mle_keeps_full_rank_with_distant_rows(self, X):
        X[: int(0.4 * len(X))] += 1e12
        assert fit_mle(X).rank == X.shape[1]

    @parametrize_textbook
    def test_rank_loss_error_of_fit_mcd_does_not_advise_fit_mcd(self, textbook):
        X = draw_gaussian(500, 3)
        X[7] = 1e20
        with pytest.raises(ValueError, match=r"lost in rounding.*smaller h") as caught:
            fit_mcd(X, h=len(X), textbook=textbook)
        assert "fit_mcd" not in str(caught.value)

    def test_mle_rejects_rank_loss_by_absorption(self):
        X = draw_gaussian(500, 3)
        X[7] = 1e20
        with pytest.raises(ValueError, match=r"lost in rounding.*MCD"):
            fit_mle(X)
        with pytest.raises(ValueError, match="lost in rounding"):
            fit_mle(np.c_[X, draw_gaussian(500, 1, seed=1)])
        with pytest.raises(ValueError, match=r"must fit in float64.*column 1"):
            fit_mle(np.c_[range(4), [1.7e308, -1.7e308, -1.7e308, -1.7e308]])
        X[7] = 1e20, 0, 0
        assert fit_mle(np.c_[X, X[:, 1]]).rank == 3

    @parametrize_fit_function
    @given(unscaled_tables, rngs)
    def test_overflowing_new_row_scores_inf(self, fit_function, X, rng):
        model = fit_function(X * 1e-20)
        Y = 1e300 * rng.choice([-1, 1], (3, X.shape[1]))
        assert_array_equal(model.score(Y), np.inf)
        assert_array_equal(model.pvalue(Y), 0)
        assert model.flag(Y, 1e-300).all()
        assert not np.isnan(model.explain(Y)).any()


class TestRankAndExactFit:
    """Linearly dependent columns, linear constraints and degenerate data."""

    @parametrize_fit_function
    @given(
        gaussian_tables,
        rngs,
        st.sampled_from(["zero", "constant", "sum"]),
        st.integers(0, 1),
    )
    def test_dependent_column_changes_no_score(
        self, fit_function, X, rng, kind, shifted
    ):
        X = X + 1e4 * shifted
        p = X.shape[1]
        column = {"zero": 0, "constant": 0.1, "sum": X[:, 0] + X[:, 1]}[kind]
        j = rng.integers(p + 1)
        Y = np.insert(X, j, column, axis=1)
        model = fit_function(Y)
        reduced = fit_function(X)
        assert (model.rank, model.threshold()) == (p, reduced.threshold())
        assert_allclose(model.score(Y), reduced.score(X), rtol=1e-6, atol=1e-8)
        assert np.isfinite(model.score(Y[0] + 1e5 * (Y[1] - Y[0])))
        violating_row = Y[0] + 1e-6 * np.eye(p + 1)[j]
        assert (
            model.score(violating_row),
            model.pvalue(violating_row),
            model.flag(violating_row),
        ) == (np.inf, 0, True)

    @given(gaussian_tables)
    def test_dependent_columns_do_not_change_the_support(self, X):
        Y = np.c_[X, X[:, 0] - X[:, 1], np.ones(len(X))]
        assert_array_equal(fit_mcd(Y).support, fit_mcd(X).support)

    @pytest.mark.parametrize("unit", [1, 2.0**-60, 2.0**60])
    def test_relative_spread_below_1e_minus_14_is_constant(self, unit):
        signs = np.resize([-1, 1], 100)
        assert fit_mle(unit * (1 + 1.5e-14 * signs)).rank == 1
        constant_fit = fit_mle(unit * (1 + 0.5e-14 * signs))
        assert constant_fit.rank == 0
        Y = unit * np.r_[1 + 0.995e-12, 1 + 1.005e-12]
        assert constant_fit.score(Y).tolist() == [0, np.inf]

    @parametrize_fit_function
    @given(gaussian_tables, rngs, st.integers(2, 5))
    def test_one_hot_columns_lose_one_degree_of_freedom(
        self, fit_function, X, rng, level_count
    ):
        Y = np.c_[X, np.eye(level_count)[rng.permutation(len(X)) % level_count]]
        model = fit_function(Y)
        assert model.rank == Y.shape[1] - 1
        assert model.flag(Y, in_sample=True).mean() < 0.1
        assert model.score(np.r_[X[0], np.zeros(level_count)]) == np.inf

    @parametrize_fit_function
    @given(gaussian_tables, rngs, st.sampled_from([1, 1e12, 1e-12]))
    def test_columns_that_agree_to_seven_digits_have_full_rank(
        self, fit_function, X, rng, unit
    ):
        noise = rng.normal(size=len(X))
        Y = np.c_[X, X[:, 0] + 1e-7 * noise] * unit
        well_conditioned = np.c_[X, noise]
        assert fit_function(Y).rank == Y.shape[1]
        assert_allclose(
            fit_function(Y).score(Y),
            fit_function(well_conditioned).score(well_conditioned),
            rtol=1e-5,
            atol=1e-6,
        )

    @pytest.mark.parametrize("p", [8, 100])
    def test_rank_with_both_near_and_exact_collinearity(self, p):
        X = draw_gaussian(5 * p, p)
        X[:, 1::2] = X[:, ::2] + 1e-7 * X[:, 1::2]
        Y = np.c_[X, X[:, :5] @ draw_gaussian(5, 3), X[:, 1]]
        assert fit_mle(Y).rank == p
        assert fit_mle(Y).score(Y).mean() == pytest.approx(p)

    @pytest.mark.parametrize("p", [1, 2, 5])
    def test_gross_error_is_flagged_at_the_minimum_row_count(self, p):
        X = draw_gaussian(p + 2, p)
        X[0] = 1e9
        assert outliers(X).tolist() == [True] + [False] * (p + 1)
        assert_array_equal(fit_mcd(X).pvalue(X, in_sample=True) > 0.01, ~outliers(X))

    @given(gaussian_tables, rngs, st.floats(0.01, 0.2), st.sampled_from([1e-3, 1, 1e6]))
    def test_violated_sum_constraint_is_an_exact_fit(self, X, rng, fraction, magnitude):
        n = len(X)
        outlier_count = int(fraction * len(X))
        total = X[:, 0] + X[:, 1]
        total[:outlier_count] += (
            magnitude
            * rng.choice([-1, 1], outlier_count)
            * rng.uniform(0.5, 2, outlier_count)
        )
        Y = np.c_[X, total]
        fit, message = fit_with_exact_fit_warning(Y)
        assert (
            f"{n - outlier_count} of {n} rows satisfy x[{X.shape[1]}] = x[0] + x[1];"
            in message
        )
        assert_array_equal(np.isinf(fit.score(Y)), np.arange(n) < outlier_count)
        assert fit.flag(Y, in_sample=True)[:outlier_count].all()

    @pytest.mark.parametrize("call", [fit_mcd, outliers])
    def test_warning_names_the_caller_the_columns_and_the_violated_constraint(
        self, call
    ):
        a, b, c = draw_gaussian(100, 3).T
        net = 5 - a - 2.5 * b + 3 * (np.arange(100) < 40)
        with pytest.warns(anomaly.ExactFitWarning) as caught:
            call({"a": a, "b": b, "c": c, "twice": 2 * c, "net": net})
        assert caught[0].filename == __file__
        assert str(caught[0].message) == (
            "exact fit of rank 3: 60 of 100 rows satisfy net = -a - 2.5*b + 5; "
            "the other 40 score inf"
        )

    @pytest.mark.parametrize("n", [2100, 3000, 11_000])
    def test_small_error_violates_a_sum_constraint_for_large_n(self, n):
        X = make_sum_columns(*draw_gaussian(n, 2).T)
        X[: n // 5, 2] += 1e-7
        assert f"{n - n // 5} of {n} rows" in fit_with_exact_fit_warning(X)[1]

    def test_one_round_row_does_not_imply_quantization(self):
        X = make_sum_columns(*draw_gaussian(200, 2).T)
        X[:40, 2] += 1e-8
        X[-1] = 1, 0.5, 1.5
        assert "160 of 200 rows" in fit_with_exact_fit_warning(X)[1]

    def test_reweighting_within_an_exact_fit_uses_its_rank(self):
        X = make_sum_columns(*draw_gaussian(2, 8000))
        X[:400, 2] += 20
        expected = fit_mcd(X[400:, :2]).inliers.mean()
        assert fit_with_exact_fit_warning(X)[0].inliers[400:].mean() == pytest.approx(
            expected, abs=0.003
        )

    def test_outliers_within_an_exact_fit_are_detected(self):
        X = draw_gaussian(300, 2)
        X[:60] += 10
        Y = np.c_[X, X.sum(axis=1) + (np.arange(300) >= 270)]
        fit, _ = fit_with_exact_fit_warning(Y)
        assert fit.flag(Y, in_sample=True)[np.r_[:60, 270:300]].all()

    def test_rare_binary_column_does_not_mask_a_violated_sum(self):
        a, b, error = draw_gaussian(400, 3).T
        X = np.c_[np.arange(400) < 2, a, b, a + b + error * (np.arange(400) < 60)]
        assert "x[3] = x[1] + x[2]; the other 60" in fit_with_exact_fit_warning(X)[1]

    def test_near_constraint_is_found_among_violating_rows(self):
        a, b, noise, error = draw_gaussian(300, 4).T
        Y = np.c_[a, b, a + b + 1e-9 * noise + error * (np.arange(300) < 60)]
        fit = fit_mcd(Y)
        assert fit.rank == 3
        assert_array_equal(anomaly.c_step(Y, fit.support), fit.support)
        assert fit.flag(Y, in_sample=True)[:60].all()
        assert fit.inliers[60:].mean() > 0.95

    def test_textbook_mode_reweights_within_the_hyperplane(self):
        fit, message = fit_with_exact_fit_warning(SETOSA, textbook=True)
        assert "29 of 50 rows satisfy x[3] = 0.2; the other 21" in message
        assert_array_equal(np.isinf(fit.score(SETOSA)), SETOSA[:, 3] != 0.2)
        assert_array_equal(
            fit.inliers, fit.raw.score(SETOSA) <= stats.chi2.isf(0.025, 3)
        )
        expected = compute_moments(SETOSA[fit.inliers])[
            1
        ] * integrate_consistency_factor(3, 0.975)
        assert_allclose(fit.cov, expected, atol=1e-12)
        assert (
            "50 of 50 rows"
            in fit_with_exact_fit_warning(SETOSA * [1, 1, 1, 0], textbook=True)[1]
        )

    @pytest.mark.parametrize("kind", REDUNDANT_COLUMN_KINDS)
    def test_textbook_mode_detects_outliers_within_a_hyperplane(self, kind):
        X = draw_with_redundant_column(kind)
        fit, _ = fit_with_exact_fit_warning(X, textbook=True, starts=50)
        assert fit.flag(X)[:40].all()
        assert not fit.inliers[:40].any()
        assert fit.flag(X)[40:][X[40:, 3] != 1].mean() < 0.06

    @pytest.mark.parametrize(("outlier_count", "error"), [(50, 2), (150, 2), (90, 10)])
    def test_integer_sum_violated_beyond_rounding_is_an_exact_fit(
        self, outlier_count, error
    ):
        X = (20 * draw_gaussian(500, 2)).round()
        Y = np.c_[X, X.sum(axis=1) + error * (np.arange(500) < outlier_count)]
        assert f"{500 - outlier_count} of 500 rows" in fit_with_exact_fit_warning(Y)[1]

    @pytest.mark.parametrize("centre", [1000, 5_000_000, 10**10])
    @given(rngs)
    def test_integers_get_no_float32_tolerance(self, centre, rng):
        X = make_sum_columns(*rng.normal(centre, 1000, (2, 1000)).round())
        X[:50, 2] += 5
        assert "950 of 1000 rows" in fit_with_exact_fit_warning(X)[1]

    @given(rngs, st.sampled_from([1, 1e3, 1e9]))
    def test_float32_sum_gives_few_false_positives_at_any_magnitude(
        self, rng, magnitude
    ):
        a, b = rng.normal(magnitude, magnitude / 5, (2, 1000)).astype(np.float32)
        assert outliers(make_sum_columns(a, b)).mean() < 0.1

    @parametrize_fit_function
    @given(
        rngs, st.permutations(range(4)), st.sampled_from([1e9, 1e13]), st.integers(1, 3)
    )
    def test_rank_with_an_offset_duplicate_column_and_a_sum(
        self, fit_function, rng, order, offset, tie_count
    ):
        a, b = rng.normal(size=(2, 100))
        a[:tie_count] = a[0]
        X = np.c_[a + offset, a, b, a + b][:, order]
        model = fit_function(X)
        assert model.rank == 2
        assert model.flag(X, in_sample=True).mean() < 0.1

    @given(rngs, st.integers(20, 60))
    def test_sentinel_rows_are_flagged_with_many_constant_columns(self, rng, n):
        X = np.c_[rng.poisson(3, (n, 8)), np.full((n, 8), 7)]
        X[:4] = -9999
        fit, _ = fit_with_exact_fit_warning(X)
        flags = fit.flag(X, in_sample=True)
        assert flags[:4].all()
        assert flags[4:].mean() < 0.3

    @parametrize_fit_function
    @pytest.mark.parametrize("row", [1, 777, 4999])
    def test_single_violation_of_a_constraint_is_flagged_for_large_n(
        self, fit_function, row
    ):
        X = make_sum_columns(*draw_gaussian(2, 5000))
        X[row, 2] += 1e-6
        assert fit_mle(X).rank == 3
        with ignore_exact_fit_warning():
            assert fit_function(X).flag(X, in_sample=True)[row]

    @parametrize_fit_function
    @settings(max_examples=20 * settings().max_examples)
    @given(degenerate_tables())
    def test_degenerate_data_gives_a_valid_fit_or_value_error(self, fit_function, X):
        assert_valid_fit_or_value_error(fit_function, X)

    @settings(max_examples=10 * settings().max_examples)
    @given(rngs, st.sampled_from([1e20, -1e37, 1e300]))
    def test_scattered_sentinels_give_a_valid_fit_or_value_error(self, rng, sentinel):
        n = rng.integers(12, 60)
        X = np.c_[
            rng.normal(size=(n, rng.integers(1, 8))), rng.poisson(2, n), np.full(n, 7)
        ]
        X[rng.random(X.shape) < rng.uniform(0.01, 0.25)] = sentinel
        assert_valid_fit_or_value_error(fit_mcd, X)

    @parametrize_fit_function
    def test_identical_rows_have_rank_zero(self, fit_function):
        model = fit_function([[0.1, 2]] * 10)
        Y = [[0.1, 2], [0.1, 2.001]]
        assert "rank=0" in repr(model)
        assert model.threshold() == 0
        assert not fit_function([[0.1]] * 3).flag([[0.1]] * 3, in_sample=True).any()
        assert model.score(Y).tolist() == [0, np.inf]
        assert model.pvalue(Y).tolist() == [1, 0]
        assert model.flag(Y).tolist() == [False, True]
        assert model.explain(Y).tolist() == [[0, 0], [0, np.inf]]

    def test_mostly_identical_rows_are_an_exact_fit_in_textbook_mode(self):
        X = draw_gaussian(100, 8)
        X[:80] = X[0]
        fit, message = fit_with_exact_fit_warning(X, textbook=True)
        assert fit.rank < 8
        assert not fit.flag(X)[:80].any()
        assert re.search(
            r"(x\[\d\] = [^,]*, ){4}.* and 8 more;",
            fit_with_exact_fit_warning(np.ones((20, 13)), textbook=True)[1],
        )
        assert "score inf" in message

    @parametrize_textbook
    @given(rngs, st.integers(1, 6), st.integers(1, 5), st.integers(10, 900))
    def test_few_distinct_rows_give_a_defined_fit(
        self, textbook, rng, distinct_count, p, n
    ):
        X = rng.normal(size=(distinct_count, p))[rng.integers(distinct_count, size=n)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", anomaly.ExactFitWarning)
            fit = fit_mcd(X[:150] if textbook else X, textbook=textbook, starts=5)
        X = X[: len(fit.inliers)]
        assert not np.isnan(fit.pvalue(X, in_sample=True)).any()
        assert np.isfinite(fit.score(X)).mean() >= 0.5
        assert caught or np.isfinite(fit.score(X)).all()


class TestMissingValues:
    """Scoring and explaining incomplete rows, and the forms of a missing value."""

    @pytest.mark.parametrize(
        "kind", ["full rank", "sum", "constant", "collinear", "rescaled"]
    )
    @given(tables(row_range=(30, 80), column_range=(2, 5), scaled=False), rngs)
    def test_incomplete_row_is_scored_by_the_marginal_mle(self, kind, X, rng):
        X = {
            "full rank": X,
            "sum": np.c_[X[:, 0] + X[:, 1], X, 2 * X[:, 0] + 3],
            "constant": np.c_[0 * X[:, 0], X, 0 * X[:, 0] + 0.1],
            "collinear": np.c_[X, X[:, 0] + 1e-7 * rng.normal(size=len(X))],
            "rescaled": X * 10.0 ** rng.integers(-150, 150, X.shape[1]),
        }[kind]
        fit = round_trip_json(fit_mle(X))
        Y = mask_at_random(X, rng, 0.4)
        results = (
            fit.score(Y),
            fit.pvalue(Y),
            fit.pvalue(Y, in_sample=True),
            fit.explain(Y),
        )
        for i, observed in enumerate(~np.isnan(Y[:8])):
            if observed.any():
                marginal = fit_mle(X[:, observed])
                Z = X[:, observed]
                expected = (
                    marginal.score(Z),
                    marginal.pvalue(Z),
                    marginal.pvalue(Z, in_sample=True),
                )
                for result, value in zip(results, expected, strict=False):
                    assert result[i] == pytest.approx(value[i], rel=1e-5, abs=1e-6)
                assert not results[3][i, ~observed].any()
                if marginal.rank == observed.sum():
                    assert_allclose(
                        results[3][i, observed], marginal.explain(Z)[i], 1e-3, 1e-4
                    )

    @pytest.mark.parametrize("slope", [1, 1e-6, 1e-11])
    def test_missing_summand_with_a_small_coefficient_violates_no_constraint(
        self, slope
    ):
        X = draw_gaussian(200, 6)
        X = np.c_[X, X[:, 0] + slope * X[:, 1]]
        Y = X.copy()
        Y[:, [1, 4]] = np.nan
        assert np.isfinite(fit_mle(X).score(Y)).all()

    @given(rngs, st.sampled_from([1e3, 1e6, 1e9]))
    def test_missing_offset_duplicate_violates_no_sum_constraint(self, rng, offset):
        a, b = rng.normal(size=(2, 200))
        X = np.c_[a + offset, a, b, a + b]
        fit = fit_mle(X)
        Y = X.copy()
        Y[:, 0] = np.nan
        assert_allclose(
            fit.score(Y), compute_naive_scores(X[:, 1:3], X[:, 1:3]), 1e-4, 1e-4
        )
        assert np.isfinite(fit.explain(Y)).all()
        assert fit.score([np.nan, 1, 1, 3]) == np.inf

    def test_constraint_applies_only_if_all_its_columns_are_observed(self):
        a, b, c = draw_gaussian(100, 3).T
        fit = fit_mle(np.c_[a, b, a + b, c])
        nan = np.nan
        Y = [[1, 1, 3, nan], [1, nan, 3, 0], [nan, nan, 3, 0], [1, 1, 2, nan]]
        assert np.isinf(fit.score(Y)).tolist() == [True, False, False, False]
        assert fit.explain(Y)[0].tolist() == [np.inf, np.inf, np.inf, 0]

    @pytest.mark.parametrize("missing_fraction", [0.1, 0.5])
    @pytest.mark.parametrize(
        "fit_function", [fit_mle, fit_mcd, lambda X: fit_mcd_quickly(X, True)]
    )
    def test_false_positive_rate_holds_with_values_missing_completely_at_random(
        self, fit_function, missing_fraction
    ):
        rng = np.random.default_rng(0)
        X = draw_contaminated(rng, 60_000, 6, 0, 0)[0]
        model = fit_function(X[:20_000])
        Y = mask_at_random(X[20_000:], rng, missing_fraction)
        assert model.flag(Y, 0.02).mean() == pytest.approx(0.02, rel=0.15)

    @parametrize_fit_function
    @pytest.mark.parametrize(
        "X",
        [draw_gaussian(50, 1), draw_gaussian(50, 3), draw_gaussian(50, 3) * [1, 1, 0]],
    )
    def test_all_nan_row_scores_nan_and_is_not_flagged(self, fit_function, X):
        model = fit_function(X)
        Y = np.r_[X[:1], X[:1] * np.nan]
        assert np.isnan(model.score(Y)).tolist() == [False, True]
        assert np.isnan(model.pvalue(Y)).tolist() == [False, True]
        assert not model.flag(Y, 0.99)[1]
        assert not model.explain(Y)[1].any()

    def test_incomplete_outliers_are_detected(self):
        rng = np.random.default_rng(0)
        X, outlier_count = draw_contaminated(rng, 2000, 5, 0.2, 5)
        assert_detects_outliers(mask_at_random(X, rng, 0.1), outlier_count)

    @parametrize_fit_function
    @pytest.mark.parametrize(
        "kind",
        ["missing at random", "all-NaN rows", "incomplete outliers", "one rare row"],
    )
    def test_ignorable_missingness_is_accepted(self, fit_function, kind):
        X = draw_with_ignorable_missingness(kind)
        with ignore_exact_fit_warning():
            model = fit_function(X)
        row_count = np.isfinite(X).any(axis=1).sum()
        if fit_function is fit_mle:
            assert model.n == row_count
        elif kind == "incomplete outliers":
            assert model.flag(X)[:200].all()
            assert 0.9 * 800 <= model.n <= 800
        else:
            assert 0.9 * row_count <= model.n <= row_count

    @pytest.mark.parametrize("missing_fraction", [0.02, 0.5, 0.9])
    def test_incomplete_scores_match_a_solve_per_row_for_large_p(
        self, missing_fraction
    ):
        rng = np.random.default_rng(0)
        X, _ = draw_contaminated(rng, 1000, 60, 0, 0)
        fit = fit_mle(X)
        Y = mask_at_random(X[:200], rng, missing_fraction)
        Y[:, 0] = 1  # so that no row is all NaN
        for row, d in zip(Y - fit.mean, fit.score(Y), strict=True):
            observed = ~np.isnan(row)
            solved = np.linalg.solve(fit.cov[np.ix_(observed, observed)], row[observed])
            assert d == pytest.approx(row[observed] @ solved)

    @pytest.mark.parametrize("missing_fraction", [0.1, 0.6, 0.85])
    @pytest.mark.parametrize("has_sum_column", [False, True])
    def test_incomplete_rows_are_explained_by_their_marginals_for_large_p(
        self, missing_fraction, has_sum_column
    ):
        rng = np.random.default_rng(0)
        X, _ = draw_contaminated(rng, 500, 30, 0, 0)
        if has_sum_column:
            X[:, 3] = X[:, 1] + X[:, 2]
        fit = fit_mle(X)
        Y = mask_at_random(X[:40], rng, missing_fraction)
        Y[:, 0] = 1  # so that no row is all NaN
        for row, reductions in zip(Y, fit.explain(Y), strict=True):
            observed = ~np.isnan(row)
            expected = fit_mle(X[:, observed]).explain([row[observed]])[0]
            assert_allclose(reductions[observed], expected, rtol=1e-6, atol=1e-9)
            assert not reductions[~observed].any()

    def test_all_missing_value_representations_are_equivalent(self):
        X = draw_gaussian(30, 3)
        fit = fit_mle(X)
        Y = mask_at_random(X, np.random.default_rng(0), 0.2)
        masked = np.ma.array(np.where(np.isnan(Y), np.inf, Y), mask=np.isnan(Y))
        columns = dict(zip("abc", masked.T, strict=True))
        for representation in (
            masked,
            list(masked),
            masked.tolist(),
            columns,
            masked.astype(object),
        ):
            assert_allclose(fit.score(representation), fit.score(Y))
            assert fit_mle(representation).n == fit_mle(Y).n


class TestImpute:
    """The conditional mean of a row's missing values."""

    @pytest.mark.parametrize("kind", ["full rank", "sum", "constant", "duplicate"])
    @given(rngs, st.sampled_from([2, 6, 20]), st.sampled_from([0.1, 0.6]))
    def test_impute_is_the_conditional_mean(self, kind, rng, p, missing_fraction):
        X = draw_correlated(rng, 100, p) + rng.normal(size=p)
        extra_column = {
            "full rank": rng.normal(size=100),
            "sum": X[:, 0] - 2 * X[:, 1] + 3,
            "constant": np.full(100, 0.1),
            "duplicate": X[:, 1],
        }[kind]
        X = rng.permutation(np.c_[X, extra_column], axis=1)
        Y = mask_at_random(X[:15], rng, missing_fraction)
        mean, cov = compute_moments(X)
        cov[abs(cov) < 1e-14] = 0  # the rounding error of a constant column
        expected = [compute_conditional_moments(mean, cov, row)[0] for row in Y]
        for units in 1, 10.0 ** rng.integers(-100, 100, p + 1):
            imputed = fit_mle(X * units).impute(Y * units)
            assert_allclose(imputed / units, expected, atol=1e-8)

    @pytest.mark.parametrize("noise_sd", [1e-3, 1e-7])
    @given(rngs)
    def test_impute_is_the_least_squares_prediction_in_a_nearly_collinear_fit(
        self, noise_sd, rng
    ):
        X = draw_correlated(rng, 100, 5)
        X[:, 1] = X[:, 0] + noise_sd * X[:, 1]
        Y = mask_at_random(X[:15], rng, 0.4)
        for i, imputed in enumerate(fit_mle(X).impute(Y)):
            design = np.c_[np.ones(100), X[:, ~np.isnan(Y[i])]]
            assert_allclose(imputed, design[i] @ np.linalg.lstsq(design, X)[0], 0, 1e-6)

    @parametrize_fit_function
    @pytest.mark.parametrize("kind", CONSTRAINT_KINDS)
    def test_imputed_rows_satisfy_the_constraints(self, fit_function, kind):
        rng = np.random.default_rng(0)
        X = draw_with_constraint(kind, rng, 300)
        model = fit_function(X)
        Y = mask_at_random(X, rng, 0.4)
        Y[:, 0] = X[:, 0]
        imputed = model.impute(Y)
        assert fit_mle(imputed).rank == 4
        assert_allclose(model.score(imputed), model.score(Y), equal_nan=False)
        assert np.isfinite(model.score(imputed)).all()
        is_determined = np.isnan(Y[:, 2:]).sum(axis=1) == 1
        assert_allclose(imputed[is_determined, 2:], X[is_determined, 2:], atol=1e-10)

    @pytest.mark.parametrize("missing_fraction", [0, 0.1, 0.6])
    @pytest.mark.parametrize("kind", ["sum", "binary"])
    def test_impute_returns_a_new_array_with_the_observed_values(
        self, kind, missing_fraction
    ):
        fit = fit_mle(draw_with_redundant_column(kind))
        rng = np.random.default_rng(0)
        Y = mask_at_random(rng.normal(size=(50, 4)), rng, missing_fraction)
        original = Y.copy()
        imputed = fit.impute(Y)
        assert_array_equal(Y, original)
        assert not np.shares_memory(imputed, Y)
        assert np.isfinite(imputed).all()
        assert_array_equal(imputed[~np.isnan(Y)], Y[~np.isnan(Y)])

    def test_impute_returns_the_columns_of_the_fit(self):
        fit = anomaly.from_dict(json.loads(FORMAT_1))
        row = {"note": "x", "total": None, "b": 4, "a": 3}
        assert_allclose(fit.impute(row), [3, 4, 7])
        assert fit.impute(row).shape == (3,)
        assert_allclose(fit.impute([row, {"a": 3}]), [[3, 4, 7], [3, 3, 6]])
        assert_allclose(fit.impute([np.nan] * 3), fit.mean)
        assert fit.impute([]).shape == (0, 3)
        assert fit_mle([1, 2, 6]).impute([np.nan, 5]).tolist() == [[3], [5]]

    @pytest.mark.parametrize("p", [2, 10])
    def test_imputed_value_is_not_finite_if_an_observed_value_is_infinite(self, p):
        X = draw_correlated(np.random.default_rng(0), 50, p)
        Y = X[:2].copy()
        Y[:, 0] = np.nan
        Y[0, 1] = -np.inf
        imputed = fit_mle(X).impute(Y)
        assert np.isfinite(imputed[:, 0]).tolist() == [False, True]
        assert_array_equal(imputed[:, 1:], Y[:, 1:])


class TestIncompleteMle:
    """fit_mle and merge of incomplete tables, by EM."""

    def test_mle_has_the_closed_form_for_a_monotone_pattern(self):
        x, noise = draw_gaussian(2, 300)
        y = np.where(x > 0.3, np.nan, 2 * x + noise)
        observed = ~np.isnan(y)
        slope, intercept = np.polyfit(x[observed], y[observed], 1)
        residual_variance = np.var((y - slope * x)[observed])
        expected = types.SimpleNamespace(
            mean=np.array([x.mean(), intercept + slope * x.mean()]),
            cov=x.var() * np.outer([1, slope], [1, slope])
            + np.diag([0, residual_variance]),
        )
        fit = fit_mle(np.c_[x, y])
        assert_same_moments(fit, expected)
        assert fit.n == 300
        assert_allclose(fit.observed_fraction, [1, observed.mean()])

    @given(incomplete_tables(), rngs)
    def test_em_never_lowers_the_likelihood_and_stays_below_the_mle(self, Y, rng):
        mle = fit_mle(Y)
        fit = fit_mle(rng.normal(size=Y.shape))
        log_likelihoods = []
        for _ in range(5):
            log_likelihoods += [compute_observed_log_likelihood(fit.mean, fit.cov, Y)]
            fit = apply_em_step(fit, Y)
        log_likelihoods += [compute_observed_log_likelihood(mle.mean, mle.cov, Y)]
        assert np.diff(log_likelihoods).min() > -1e-8

    @given(incomplete_tables(), rngs)
    def test_mle_is_a_fixed_point_of_em_and_a_local_maximum(self, Y, rng):
        original = Y.copy()
        fit = fit_mle(Y)
        assert_array_equal(Y, original)
        assert_same_moments(apply_em_step(fit, Y), fit)
        maximum = compute_observed_log_likelihood(fit.mean, fit.cov, Y)
        shifts = 1e-3 * rng.normal(size=(Y.shape[1] + 1, Y.shape[1])) @ fit.factor
        for sign in -1, 1:
            mean = fit.mean + sign * shifts[0]
            root = fit.factor + sign * shifts[1:]
            assert compute_observed_log_likelihood(mean, root.T @ root, Y) < maximum

    def test_table_without_a_complete_row_is_fitted(self):
        X = draw_correlated(np.random.default_rng(0), 300, 3)
        Y = mask_cyclically(X, 300)
        fit = fit_mle(Y)
        assert_same_moments(apply_em_step(fit, Y), fit)
        assert_same_moments(fit, fit_mle(X), tolerance=0.2)

    @given(incomplete_tables(), rngs)
    def test_mle_is_equivariant_under_column_scales_and_order(self, Y, rng):
        p = Y.shape[1]
        Z = (Y * 10.0 ** rng.integers(-100, 100, p))[:, rng.permutation(p)]
        assert_allclose(fit_mle(Z).pvalue(Z), fit_mle(Y).pvalue(Y), rtol=1e-5)

    def test_n_and_observed_fraction_exclude_all_nan_rows(self):
        Y = mask_cyclically(draw_gaussian(40, 2), 8)
        padded = np.r_[np.full((60, 2), np.nan), Y]
        fit = fit_mle(padded)
        assert (fit.n, fit.observed_fraction) == (40, pytest.approx([0.9, 0.9]))
        assert_array_equal(
            fit.pvalue(padded, in_sample=True)[60:],
            fit_mle(Y).pvalue(Y, in_sample=True),
        )
        with pytest.raises(ValueError, match="the 40 rows that were fitted, got 32"):
            fit.flag(Y[8:], in_sample=True)

    def test_new_rows_use_the_effective_row_count_and_fitted_rows_use_n(self):
        Y = mask_cyclically(draw_gaussian(60, 3), 45)
        fit = fit_mle(Y)
        d = fit.score(Y)
        ranks = np.isfinite(Y).sum(axis=1)
        f = NULL_DISTRIBUTIONS["f_threshold"](60 * 0.75**3, ranks)
        beta = NULL_DISTRIBUTIONS["beta_threshold"](60, ranks)
        assert_allclose(fit.pvalue(Y), f.sf(d))
        assert_allclose(fit.pvalue(Y, in_sample=True), beta.sf(d))
        assert fit.threshold() == pytest.approx(f.isf(0.01)[-1])

    @given(incomplete_tables(), st.integers(1, 40))
    def test_merge_of_tables_equals_the_mle_of_their_concatenation(self, Y, part_count):
        merged = anomaly.merge(*np.array_split(Y, part_count), Y[:2] * np.nan, Y[:0])
        assert merged.to_dict() == fit_mle(Y).to_dict()

    def test_merge_of_a_complete_fit_and_incomplete_rows_is_exact(self):
        a, b = draw_correlated(np.random.default_rng(0), 500, 2).T
        fit = fit_mle({"a": a[:200], "b": b[:200]})
        merged = anomaly.merge(fit, {"b": b[200:] + 1, "a": [None] * 300})
        a[200:] = np.nan
        b[200:] += 1
        expected = fit_mle(np.c_[a, b])
        assert_same_moments(merged, expected)
        assert (merged.n, merged.columns) == (500, ("a", "b"))
        assert merged.threshold() == pytest.approx(expected.threshold())

    def test_merge_of_incomplete_fits_pools_their_moments(self):
        rng = np.random.default_rng(0)
        Y = mask_at_random(draw_correlated(rng, 900, 4), rng, 0.15)
        fits = [fit_mle(Y[:300]), fit_mle(Y[300:])]
        merged = anomaly.merge(*fits)
        weights = [fit.n / merged.n for fit in fits]
        mean = np.average([fit.mean for fit in fits], axis=0, weights=weights)
        covs = [fit.cov + np.outer(fit.mean - mean, fit.mean - mean) for fit in fits]
        assert_allclose(merged.mean, mean)
        assert_allclose(merged.cov, np.average(covs, axis=0, weights=weights))
        expected = fit_mle(Y)
        assert_same_moments(merged, expected, tolerance=0.02)
        assert merged.n == expected.n
        assert merged.observed_fraction == pytest.approx(expected.observed_fraction)


class TestIncompleteFits:
    """Calibration, recall and rank of the fits of incomplete tables."""

    @parametrize_fit_function
    @pytest.mark.parametrize(
        ("n", "p", "missing_fraction", "replicate_count"),
        [
            # Close to the rule on the count of incomplete rows
            (12, 3, 0.05, 100),
            (20, 5, 0.05, 60),
            # Close to the rule on the effective row count
            (50, 10, 0.05, 30),
            (42, 5, 0.2, 30),
            (32, 2, 0.35, 40),
            (80, 5, 0.35, 15),
            (165, 10, 0.35, 6),
            # Far from both
            (600, 5, 0.2, 4),
        ],
    )
    def test_false_positive_rate_holds_for_fitted_and_new_rows(
        self, fit_function, n, p, missing_fraction, replicate_count
    ):
        *false_positive_rates, recall = measure_incomplete_rates(
            fit_function, n, p, missing_fraction, replicate_count
        )
        assert max(false_positive_rates) <= 0.025
        assert recall > 0.95

    @parametrize_all_fit_functions
    def test_fit_is_consistent_at_the_gaussian(self, fit_function):
        rng = np.random.default_rng(0)
        model = fit_function(mask_at_random(draw_correlated(rng, 20_000, 3), rng, 0.3))
        assert_allclose(model.mean, 0, atol=0.04)
        assert_allclose(model.cov, (1 + np.eye(3)) / 2, atol=0.08)

    @parametrize_fit_function
    def test_column_that_starts_late_causes_no_swamping(self, fit_function):
        X = np.c_[draw_gaussian(1000, 1), np.arange(1000) // 100]
        X[:400, 0] = np.nan
        model = fit_function(X)
        assert model.flag(X, in_sample=True).mean() < 0.025
        assert model.flag([[6, 2], [np.nan, 25]]).all()

    @parametrize_fit_function
    @reduced_examples
    @given(rngs, st.floats(0.25, 0.75), st.integers(0, 2))
    def test_missingness_that_depends_on_a_column_causes_no_swamping(
        self, fit_function, rng, nonsmoker_fraction, exception_count
    ):
        smoker = rng.random(1000) > nonsmoker_fraction
        cigarettes = np.where(smoker, rng.normal(15, 4, 1000), np.nan)
        cigarettes[np.flatnonzero(~smoker)[:exception_count]] = 0
        X = np.c_[rng.normal(size=1000), smoker, cigarettes]
        model = fit_function(X)
        assert model.flag(X, in_sample=True).mean() < 0.04
        assert model.flag([[0, 1, 60], [8, 0, np.nan]]).all()

    def test_recall_with_few_complete_rows_is_that_of_a_fit_to_the_inliers(self):
        rng = np.random.default_rng(0)
        X = draw_correlated(rng, 1000, 30)
        oracle = fit_mle(X[100:])
        X[:100, :3] += [4, -4, 4]
        Y = mask_at_random(X, rng, 0.1)
        expected_recall = oracle.flag(Y[:100]).mean()
        assert expected_recall > 0.9
        assert_detects_outliers(Y, 100, expected_recall - 0.05, 0.025)

    def test_incomplete_rows_that_violate_a_sum_are_flagged(self):
        X = draw_with_constraint("continuous sum", np.random.default_rng(0), 1000)
        X[:15, 4] += 1
        X[:15, 0] = np.nan
        fit, message = fit_with_exact_fit_warning(X)
        assert "985 of 1000 rows satisfy x[4] = x[2] + x[3]; the other 15" in message
        assert_array_equal(np.isinf(fit.score(X)), np.arange(1000) < 15)
        assert fit.flag(X, in_sample=True)[15:].mean() < 0.025

    @parametrize_all_fit_functions
    @pytest.mark.parametrize("kind", CONSTRAINT_KINDS)
    @pytest.mark.parametrize("missing_fraction", [0.03, 0.25])
    def test_constraint_lowers_the_rank(self, fit_function, kind, missing_fraction):
        rng = np.random.default_rng(0)
        X = draw_with_constraint(kind, rng, 400)
        model = fit_function(mask_at_random(X, rng, missing_fraction))
        assert model.score(X[-1] + [np.nan, 0, 0, 0, 0.5]) == np.inf
        if fit_function is fit_textbook_mcd and kind == "one-hot":
            assert model.rank <= 4  # any h rows that lack one level are an exact fit
        else:
            assert model.rank == 4
            assert np.isfinite(model.score(X)).all()
            assert model.flag(X).mean() < 0.06

    @parametrize_fit_function
    def test_constraint_is_found_without_a_complete_row(self, fit_function):
        rng = np.random.default_rng(0)
        X = draw_with_constraint("continuous sum", rng, 400)
        Y = np.c_[mask_cyclically(X[:, :2], 400), X[:, 2:]]
        assert fit_function(Y).rank == 4

    @parametrize_textbook
    @pytest.mark.parametrize(
        ("h", "expected_size"), [(None, 102), (0.75, 150), (180, 180)]
    )
    def test_support_and_inliers_index_the_input_and_include_incomplete_rows(
        self, textbook, h, expected_size
    ):
        X = mask_cyclically(draw_gaussian(204, 3), 100)
        X[:2] = np.nan
        X[2:4, 1] = np.inf
        X[4:14] += 20
        original = X.copy()
        fit = fit_mcd_quickly(X, textbook, h=h)
        assert_array_equal(X, original)
        assert len(fit.support) == expected_size
        assert fit.support.min() >= 14
        assert 0.3 < np.mean(fit.support < 100) < 0.6
        assert not fit.inliers[:14].any()
        assert fit.inliers[14:100].mean() > 0.85
        assert (fit.n, fit.inliers.size) == (fit.inliers.sum(), 204)
        assert fit.observed_fraction.mean() == pytest.approx(1 - 96 / 600)
        assert fit.flag(X, in_sample=True)[:14].tolist() == [False] * 2 + [True] * 12

    @parametrize_textbook
    def test_seed_determines_the_fit(self, textbook):
        X = mask_cyclically(draw_gaussian(100, 3), 40)
        first, repeated, from_generator, other = (
            fit_mcd_quickly(X, textbook, rng=rng).to_dict()
            for rng in (7, 7, np.random.default_rng(7), 8)
        )
        assert first == repeated == from_generator != other

    @pytest.mark.parametrize("sentinel_count", [10, 60, 200, 350])
    def test_complete_sentinel_rows_are_flagged_among_incomplete_rows(
        self, sentinel_count
    ):
        X = mask_cyclically(draw_correlated(np.random.default_rng(0), 1000, 6), 980)
        X[:sentinel_count] = -999
        assert_detects_outliers(X, sentinel_count, 1, max_false_positive_rate=0.025)
        assert_allclose(fit_mcd(X).cov.diagonal(), 1, atol=0.3)

    def test_cluster_is_detected_if_most_rows_are_incomplete(self):
        rng = np.random.default_rng(0)
        X = mask_at_random(draw_correlated(rng, 1000, 5), rng, 0.2)
        X[:250] += 8
        assert_detects_outliers(X, 250, max_false_positive_rate=0.025)

    @pytest.mark.parametrize("cluster_sd", [0, 0.01, 20])
    def test_cluster_of_complete_rows_does_not_inflate_the_fit(self, cluster_sd):
        for seed in range(3):
            X = draw_gaussian(1000, 4, seed)
            Y = mask_cyclically(X, 1000)
            Y[:300] = 100 + cluster_sd * X[:300]
            fit = fit_mcd(Y)
            assert fit.flag(Y, in_sample=True)[:300].all()
            assert_allclose(fit.cov, np.eye(4), atol=0.3)

    @parametrize_fit_function
    def test_strong_correlation_is_found_without_a_complete_row(self, fit_function):
        residual_sds = []
        for seed in range(5):
            X = draw_gaussian(500, 3, seed)
            X[:, 1] = X[:, 0] + 0.01 * X[:, 1]
            residual_sds.append(fit_function(mask_cyclically(X, 500)).factor[1, 1])
        assert np.median(residual_sds) == pytest.approx(0.01, rel=0.5)

    @pytest.mark.parametrize(
        "kind",
        ["binary, 10% ones", "N(10, 4), 90% zeros", "binary and a shifted column"],
    )
    def test_missing_values_in_a_tied_column_cause_no_swamping(self, kind):
        rng = np.random.default_rng(0)
        X = np.c_[rng.normal(size=(1000, 2)), draw_columns(kind, rng, 1000)]
        X = mask_at_random(X, rng, 0.15)
        X[:5, 0] = 12
        assert_detects_outliers(X, 5, min_recall=1, max_false_positive_rate=0.025)

    @pytest.mark.parametrize("seed", range(8))
    def test_incomplete_one_hot_groups_cause_no_swamping(self, seed):
        rng = np.random.default_rng(seed)
        groups = [draw_one_hot(rng, 600, 5) for _ in range(3)]
        X = mask_at_random(np.column_stack([rng.normal(size=600), *groups]), rng, 0.1)
        X[:3, 0] = 12
        fit = fit_mcd(X)
        flags = fit.flag(X, in_sample=True)
        assert fit.rank >= 13  # no level is mistaken for a constant column
        assert flags[:3].all()
        assert flags[3:].mean() < 0.025

    @pytest.mark.parametrize("observed_count", [6, 10, 20])
    def test_sparse_column_raises_the_threshold_only_for_rows_that_have_it(
        self, observed_count
    ):
        rates = []
        for seed in range(40):
            X, Y = draw_gaussian(1000, 3, seed).reshape(2, 500, 3)
            X[observed_count:, 2] = np.nan
            fit = fit_mle(X)
            rates.append([fit.flag(Y).mean(), fit.flag(Y * [1, 1, np.nan]).mean()])
            assert fit.flag([5, 0, np.nan])
        rate_with_column, rate_without_column = np.mean(rates, axis=0)
        assert rate_with_column < 0.025
        assert 0.005 < rate_without_column < 0.015

    @pytest.mark.parametrize("row_count", [1000, 20_000])
    def test_sparse_column_keeps_its_correlation(self, row_count):
        X = draw_gaussian(row_count, 3)
        X[:, 2] += 5 * X[:, 0]
        X[100:, 2] = np.nan
        fit = fit_mcd(X)
        assert fit.cov[0, 2] == pytest.approx(5, rel=0.1)
        assert fit.flag([[1, 0, 5], [1, 0, -5]]).tolist() == [False, True]

    @given(rngs)
    def test_imputed_rows_satisfy_a_constraint_beside_collinear_columns(self, rng):
        percentages = rng.dirichlet([5, 5, 5], 300).astype(np.float32)
        X = np.c_[percentages, draw_one_hot(rng, 300, 4), rng.normal(size=300)]
        fit = fit_mle(X)
        assert np.isfinite(fit.score(mask_at_random(X, rng, 0.1))).all()


@parametrize_fit_function
class TestTooFewObservedValues:
    """The rule for rejecting an incomplete table, as fit_mle documents it."""

    def test_effective_row_count_must_be_4_p(self, fit_function):
        X = mask_cyclically(draw_gaussian(41, 3), 41)  # 41 (2/3)^3 = 12.15
        assert fit_function(X).rank == 3
        with pytest.raises(ValueError, match=r"at least 12, got 11\.9"):
            fit_function(X[:40])

    def test_each_column_must_have_2_p_values(self, fit_function):
        X = draw_gaussian(100, 3)
        X[6:, 1] = np.nan
        assert fit_function(X).rank == 3
        with pytest.raises(ValueError, match=r"got 5\..*missing values: 1 \(94\)$"):
            fit_function(X[1:])

    def test_half_of_n_minus_p_rows_may_be_incomplete(self, fit_function):
        X = draw_gaussian(13, 5)
        assert fit_function(mask_cyclically(X, 4)).rank == 5
        with pytest.raises(ValueError, match="too few observed values"):
            fit_function(mask_cyclically(X, 5))

    def test_error_gives_the_counts_and_the_most_incomplete_columns(self, fit_function):
        a, b, c = draw_gaussian(30, 3).T
        b[:20] = np.nan
        c[2:] = np.nan
        for call in fit_function, anomaly.merge:
            with pytest.raises(
                ValueError,
                match=r"too few observed values for 3 columns: 42 in 30 rows, of which "
                r"0 are complete.*missing values: 'c' \(28\), 'b' \(20\)$",
            ):
                call({"a": a, "b": b, "c": c})

    def test_all_nan_column_of_an_array_is_named(self, fit_function):
        X = draw_gaussian(100, 3) * [1, np.nan, 1]
        with pytest.raises(ValueError, match=r"missing values: 1 \(100\)$"):
            fit_function(X)

    def test_all_nan_named_column_is_left_out(self, fit_function, frame_library):
        X = draw_gaussian(50, 2)
        text = "a,b,\n" + "".join(f"{a},{b},\n" for a, b in X)
        for frame in (
            frame_library.read_csv(io.StringIO(text)),
            frame_library.DataFrame({"a": X[:, 0], "z": [None] * 50, "b": X[:, 1]}),
        ):
            model = fit_function(frame)
            assert model.columns == anomaly.merge(frame, frame).columns == ("a", "b")
            assert_allclose(model.score(frame), fit_function(X).score(X))
            assert_array_equal(outliers(frame, 0.2), outliers(X, 0.2))

    @pytest.mark.parametrize("empty_index", [0, 1, 2])
    def test_all_nan_column_with_a_default_label_is_left_out(
        self, fit_function, empty_index
    ):
        pd = pytest.importorskip("pandas")
        X = draw_gaussian(50, 2)
        frame = pd.DataFrame(np.insert(X, empty_index, np.nan, axis=1))
        model = fit_function(frame)
        assert model.columns == tuple(j for j in range(3) if j != empty_index)
        assert_allclose(model.score(frame), fit_function(X).score(X))
        assert_array_equal(outliers(frame, 0.2), outliers(X, 0.2))


class TestExplain:
    """Each column's contribution to the score."""

    @given(tables(row_range=(30, 150), column_range=(2, 6), scaled=False), rngs)
    def test_explain_is_the_leave_one_column_out_score_reduction(self, X, rng):
        fit = fit_mle(X)
        Y = X[:5] + rng.normal(size=(5, X.shape[1]))
        for j, reduction in enumerate(fit.explain(Y).T):
            reduced_scores = compute_naive_scores(
                np.delete(X, j, 1), np.delete(Y, j, 1)
            )
            assert_allclose(
                fit.score(Y) - reduction, reduced_scores, rtol=1e-6, atol=1e-7
            )
        assert_allclose(fit.explain(Y[0]), fit.explain(Y)[0], rtol=1e-6, atol=1e-9)

    @parametrize_fit_function
    @given(rngs, st.permutations(range(5)))
    def test_explain_selects_only_contributing_columns_in_a_singular_fit(
        self, fit_function, rng, order
    ):
        a, b, c = rng.normal(size=(3, 200))
        X = np.c_[a, b, a + b, c, 0 * c + 7]
        names = np.array([*"abtck"])
        model = fit_function(X[:, order])
        for row, expected_names in [
            ([9, 0, 9, 0.5, 7], "at"),
            ([0, 9, 9, 0.5, 7], "bt"),
            ([1, 0, 1, 9, 7], "c"),
        ]:
            reductions = model.explain(np.take(row, order))
            assert names[order][reductions.argmax()] in expected_names
            assert_allclose(
                reductions,
                restore_column_order(model, order).explain(row)[order],
                1e-6,
                1e-9,
            )
        assert not model.explain(X[:, order])[:, order.index(4)].any()

    @parametrize_fit_function
    @pytest.mark.parametrize(
        ("perturbed", "expected_columns"),
        [([0], [0]), ([1], [1, 2]), ([4], [3, 4]), ([5], [5])],
    )
    def test_explain_selects_the_columns_of_violated_constraints(
        self, fit_function, perturbed, expected_columns
    ):
        a, b, c, d = draw_gaussian(200, 4).T
        X = np.c_[a, b, a + b, c, a - c, np.full(200, 7), d]
        model = fit_function(X)
        for error in 1e-3, 1, 1e300:
            row = X[0] + error * np.isin(range(7), perturbed)
            expected = np.where(np.isin(range(7), expected_columns), np.inf, 0)
            assert_array_equal(model.explain([row, X[1]])[0], expected)
            assert np.isfinite(model.explain([row, X[1]])[1]).all()

    def test_explain_selects_an_element_that_overflows(self):
        fit = fit_mle(draw_gaussian(50, 3) @ np.triu(np.ones((3, 3))))
        assert fit.explain(1e300 * np.eye(3)).argmax(axis=1).tolist() == [0, 1, 2]

    def test_masking_the_largest_contribution_reveals_a_second_error(self):
        rng = np.random.default_rng(0)
        X = draw_contaminated(rng, 3000, 8, 0, 0)[0]
        fit = fit_mle(X)
        Y = X[:300].copy()
        row_indices = np.arange(300)
        perturbed = rng.permuted(np.tile(np.arange(8), (300, 1)), axis=1)[:, :2]
        Y[row_indices[:, None], perturbed] += 10 * X.std(axis=0)[perturbed]
        first = fit.explain(Y).argmax(axis=1)
        Y[row_indices, first] = np.nan
        selected = np.c_[first, fit.explain(Y).argmax(axis=1)]
        assert (np.sort(selected) == np.sort(perturbed)).all(axis=1).mean() > 0.7


class TestInput:
    """Accepted table types, column labels and input validation."""

    @parametrize_fit_function
    @given(rngs)
    def test_all_numeric_representations_give_the_same_fit(self, fit_function, rng):
        X = rng.integers(0, 200, (60, 3)).astype(float)
        read_only = X.copy()
        read_only.flags.writeable = False
        decimals = [[decimal.Decimal(x) for x in row] for row in X]
        representations = [
            X.tolist(),
            np.asfortranarray(X),
            read_only,
            np.ma.array(X),
            decimals,
        ]
        representations += [
            X.astype(dtype) for dtype in (np.uint8, int, np.float32, object)
        ]
        representations += [np.repeat(X, 2, axis=1)[:, ::2]]
        for representation in representations:
            assert_allclose(
                fit_function(representation).score(representation),
                fit_function(X).score(X),
            )
            assert_array_equal(np.asarray(representation, dtype=float), read_only)
        assert_allclose(
            fit_function(X > 99).score(X > 99),
            fit_function(1.0 * (X > 99)).score(1.0 * (X > 99)),
        )

    @parametrize_fit_function
    def test_one_dimensional_input(self, fit_function):
        x = draw_gaussian(30, 1)[:, 0]
        X = draw_gaussian(30, 2)
        assert_array_equal(
            fit_function(x).score(x), fit_function(x[:, None]).score(x[:, None])
        )
        assert (fit_function(x).mean.shape, fit_function(x).cov.shape) == ((1,), (1, 1))
        assert fit_function(x).score([1]).shape == (1,)
        for model, row in (fit_function(x), 1.5), (fit_function(X), X[0]):
            for method in model.score, model.pvalue, model.flag:
                assert np.isscalar(method(row))
                assert method(row) == method([row])[0]
        assert fit_function(X).flag(X[:0]).shape == (0,)
        assert fit_function(x[:29]).mean.shape == (1,)

    @pytest.mark.parametrize(
        ("element", "cause"),
        [
            ("1.5", r"text \(1.5\)"),
            (2j, r"complex \(2j\)"),
            (datetime.date(2020, 1, 2), r"date \(2020-01-02\)"),
        ],
    )
    def test_invalid_element_error_names_its_row_and_column(self, element, cause):
        rows = draw_gaussian(9, 3).tolist()
        fit = fit_mle(draw_gaussian(9, 3))
        rows[4][2] = rows[6][0] = element
        rows[1][1] = None
        singular_fit = fit_mle(draw_gaussian(9, 3) * [1, 1, 0])
        for call in (
            fit_mle,
            fit_mcd,
            anomaly.merge,
            fit.flag,
            fit.explain,
            singular_fit.score,
        ):
            with pytest.raises(ValueError, match=f"row 4, column 2 holds {cause}"):
                call(rows)

    @pytest.mark.parametrize(
        ("element", "cause"), [(-np.inf, "-inf"), (np.inf, "inf"), (10**400, "inf")]
    )
    def test_infinite_element_scores_inf_and_is_rejected_by_the_mle(
        self, element, cause
    ):
        X = draw_gaussian(300, 3)
        rows = X.tolist()
        rows[0][2] = rows[1][0] = element
        rows[1][1] = None
        for call in fit_mle, anomaly.merge:
            with pytest.raises(ValueError, match=f"row 0, column 2 holds {cause}"):
                call(rows)
        mcd = fit_mcd(rows)
        assert mcd.to_dict() == fit_mcd(X[2:]).to_dict()
        assert_detects_outliers(rows, 2, min_recall=1, max_false_positive_rate=0.025)
        assert outliers(rows, textbook=True, starts=15)[:2].all()
        for model in mcd, fit_mle(X), fit_mle(X[:, [0, 1, 1]]):
            assert model.score(rows[:2]).tolist() == [np.inf, np.inf]
            assert model.pvalue(rows[:2]).tolist() == [0, 0]
            assert model.flag(rows[:2]).all()
            assert model.explain(rows[:2]).tolist() == [[0, 0, np.inf], [np.inf, 0, 0]]

    def test_index_saved_in_a_csv_file_is_not_fitted(self, frame_library):
        pd = pytest.importorskip("pandas")
        X = draw_gaussian(1000, 2)
        X[-5:, 0] = 9
        text = pd.DataFrame(X, columns=["a", "b"]).to_csv()
        saved_twice = pd.read_csv(io.StringIO(text)).to_csv()
        for saved in text, saved_twice:
            frame = frame_library.read_csv(io.StringIO(saved))
            fit = fit_mcd(frame[:500])
            assert fit.columns == ("a", "b")
            flags = fit.flag(frame[500:])
            assert flags[-5:].all()
            assert flags[:-5].mean() < 0.025

    def test_identifier_column_is_fitted(self):
        names = "id", "Unnamed: 3", "index"
        table = dict(zip(names, draw_gaussian(3, 9), strict=True))
        assert fit_mle(table).columns == names

    def test_masked_dask_array_keeps_its_mask(self):
        da = pytest.importorskip("dask.array")
        X = draw_gaussian(100, 2)
        X[:10, 0] = -9999
        lazy = da.ma.masked_equal(da.asarray(X, chunks=30), -9999)
        expected = fit_mle(np.where(X == -9999, np.nan, X))
        for table in lazy, {"a": lazy[:, 0], "b": lazy[:, 1]}:
            assert_same_moments(fit_mle(table), expected)

    def test_text_column_error_names_the_first_unparsable_value(self, frame_library):
        lines = [f"{a},{b}" for a, b in draw_gaussian(2000, 2)]
        lines[3] = "1,"
        lines[4] = "1,-1e-05"
        lines[1500] = lines[1700] = "1,?"
        options = (
            {"infer_schema_length": None} if frame_library.__name__ == "polars" else {}
        )
        frame = frame_library.read_csv(
            io.StringIO("\n".join(["a,b", *lines])), **options
        )
        with pytest.raises(ValueError, match=r"row 1500, column 'b' holds text \(\?\)"):
            fit_mle(frame)

    @pytest.mark.parametrize(
        "type_name",
        ["generator", "DictReader", "csr_matrix", "LazyFrame", "list of Row"],
    )
    def test_unsupported_container_error_names_its_type_and_a_conversion(
        self, type_name
    ):
        X = draw_gaussian(20, 3)
        row_type = dataclasses.make_dataclass("Row", "abc")
        make_container = {
            "generator": lambda: (row for row in X),
            "DictReader": lambda: csv.DictReader(["a,b,c", "1,2,3"]),
            "csr_matrix": lambda: sparse.csr_matrix(X),
            "LazyFrame": lambda: pytest.importorskip("polars").LazyFrame(X),
            "list of Row": lambda: [row_type(*row) for row in X],
        }[type_name]
        named_fit = fit_mle(dict(zip("abc", X.T, strict=True)))
        for call in fit_mle, outliers, anomaly.merge, fit_mle(X).flag, named_fit.impute:
            with pytest.raises(ValueError, match=rf"got {type_name}\. Convert it"):
                call(make_container())

    @pytest.mark.parametrize(
        "kind", ["dict of rows", "text columns", "long text", "long names", "sparse"]
    )
    def test_error_message_is_short_for_a_large_table(self, kind):
        X = draw_gaussian(2000, 3)
        table = {
            "dict of rows": dict(
                enumerate(make_records(dict(zip("abc", X.T, strict=True))))
            ),
            "text columns": {f"c{j}": ["x"] * 9 for j in range(2000)},
            "long text": {"a": ["x" * 10_000] * 9},
            "long names": {letter * 10_000: ["x"] * 9 for letter in "abcdefg"},
            "sparse": mask_at_random(X.reshape(100, 60), np.random.default_rng(0), 0.5),
        }[kind]
        for call in fit_mle, outliers, anomaly.merge, fit_mle(X).score:
            with pytest.raises(ValueError) as caught:
                call(table)
            assert len(str(caught.value)) < 800

    @parametrize_fit_function
    @pytest.mark.parametrize(
        ("X", "message"),
        [
            (np.arange(9).astype("datetime64[ns]"), "row 0, column 0 holds datetime64"),
            (np.arange(9).astype("timedelta64[ns]"), "holds timedelta64"),
            (np.ones((9, 2), dtype=complex), "holds complex"),
            (np.ones((9, 2, 2)), "1-D or 2-D, got shape"),
            ([[1, 2], [3]], "rows must have equal lengths"),
            ({"a": [1, 2, 3], "b": [1, 2]}, r"'b' must be 1-D, .*3,.*got .2,"),
            ({"a": range(9), "b": draw_gaussian(9, 2)}, "column 'b' must be 1-D"),
            (
                {"id": ["x"] * 9, "a": range(9), "note": ["y"] * 9},
                "'id' holds text.*'note' holds",
            ),
            ([{"a": 1}, [2]] * 9, "all rows or none must have labels"),
            ([], "empty"),
            (np.ones((9, 0)), "empty"),
            (draw_gaussian(3, 3), "at least [45] rows for 3 columns, got 3$"),
            (draw_gaussian(30, 500), "500 columns, got 30.* principal components"),
        ],
    )
    def test_invalid_table_is_rejected(self, fit_function, X, message):
        with pytest.raises(ValueError, match=message):
            fit_function(X)

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda X: fit_mle(X).score(X[:, :2]), "the fit's 3 columns, got 2"),
            (lambda X: fit_mle(X).score([1, 2]), "the fit's 3 columns, got 2"),
            (lambda X: fit_mcd(X, h=11), "h must be an integer from 12 to 20.*got 11"),
            (lambda X: outliers(X, h=21), "h must be an integer from 12 to 20.*got 21"),
            (lambda X: fit_mcd(X, h=15.0), "h must be an integer"),
            (lambda X: fit_mcd(X, h=0.4), "a float from 0.5 to 1, got 0.4"),
            (lambda X: fit_mcd(X, h=1), "h must be an integer"),
            (lambda X: fit_mcd(X, h=11, textbook=True), "from 12 to 20"),
            (lambda X: outliers(X, starts=0), "starts must be an integer from 1"),
            (
                lambda X: outliers(X, starts=10**14),
                "starts must be an integer from 1 to",
            ),
            (
                lambda X: anomaly.c_step(np.r_[X, X * np.nan], range(9)),
                "no missing value, got NaN in row 20, column 0",
            ),
            (lambda X: fit_mcd(X[:4]), "at least 5 rows"),
            (lambda X: fit_mcd(np.zeros((2, 1001))), "at most 1,000 columns, got 1001"),
            (lambda X: fit_mcd(np.zeros((2, 1000))), "at least 1002 rows"),
            (
                lambda X: fit_mle(X[:4]).pvalue(X[:4], in_sample=True),
                "at least 5 fitted rows",
            ),
            (
                lambda X: anomaly.c_step(X, [0, 1, 2]),
                "subset must be .* at least 4, got 3",
            ),
            (
                lambda X: anomaly.c_step(X, [0, 1, 2, 2]),
                "distinct row indices from 0 to 19",
            ),
            (lambda X: anomaly.c_step(X, [0, 1, 2, 20]), "distinct row indices"),
            (lambda X: anomaly.c_step(X, [0.0, 1, 2, 3]), "distinct row indices"),
            (
                lambda X: anomaly.empirical_influence(np.mean, X, [1]),
                "3 columns, got 1",
            ),
            (
                lambda X: anomaly.empirical_influence(np.mean, X, X[0], 0),
                "copies must be",
            ),
        ],
    )
    def test_invalid_arguments_are_rejected(self, call, message):
        with pytest.raises(ValueError, match=message):
            call(draw_gaussian(20, 3))

    def test_minimum_row_counts_are_accepted(self):
        X = draw_gaussian(5, 3)
        mle = fit_mle(X)
        assert fit_mcd(X).threshold(in_sample=True) == mle.threshold(in_sample=True)
        assert mle.pvalue(X, in_sample=True).max() < 1
        assert fit_mle(X[:4]).threshold() > mle.threshold(in_sample=True)

    @pytest.mark.parametrize("alpha", [0, 1, -0.1, 5, np.nan])
    @pytest.mark.parametrize(
        "call",
        [
            pytest.param(lambda X, alpha: outliers(X, alpha), id="outliers"),
            pytest.param(lambda X, alpha: fit_mle(0 * X).flag(X, alpha), id="flag"),
            pytest.param(lambda X, alpha: anomaly.chi2_threshold(2, alpha), id="chi2"),
            pytest.param(lambda X, alpha: anomaly.f_threshold(9, 2, alpha), id="f"),
            pytest.param(
                lambda X, alpha: anomaly.beta_threshold(9, 2, alpha), id="beta"
            ),
        ],
    )
    def test_invalid_alpha_is_rejected(self, call, alpha):
        with pytest.raises(ValueError, match="alpha must be strictly between 0 and 1"):
            call(draw_gaussian(9, 2), alpha)

    def test_labelled_rows_are_matched_by_name(self):
        assert_matched_by_name(make_records)
        assert_matched_by_name(make_namedtuples)
        assert_matched_by_name(lambda c: np.rec.fromarrays([*c.values()], names=[*c]))
        fit = fit_mle({"a": [1, 2, 4, 8], "b": [3, 1, 4, 1]})
        rows = [{"b": 2, "a": 5, "note": "x"}, {"a": 5}, {"b": None, "a": 5}]
        assert_allclose(fit.score(rows), fit.score([[5, 2], [5, None], [5, None]]))
        assert fit.score(make_namedtuples({"b": [2], "a": [5]})[0]) == fit.score([5, 2])
        assert fit.flag([]).shape == (0,)

    @pytest.mark.parametrize(
        "container", [tuple, collections.deque, collections.UserList]
    )
    @pytest.mark.parametrize("kind", ["dict", "namedtuple", "sqlite3.Row", "Series"])
    def test_any_sequence_of_labelled_rows_is_matched_by_name(self, container, kind):
        def make_rows(columns):
            if kind == "sqlite3.Row":
                return make_sqlite_rows(columns)
            if kind == "Series":
                return map(pytest.importorskip("pandas").Series, make_records(columns))
            return (
                make_records(columns) if kind == "dict" else make_namedtuples(columns)
            )

        assert_matched_by_name(lambda columns: container(make_rows(columns)))
        fit = fit_mle({"a": [1, 2, 4, 8], "b": [3, 1, 4, 1]})
        (row,) = make_rows({"b": [2], "a": [5]})
        assert fit.score(row) == fit.score([5, 2])

    @pytest.mark.parametrize("package", ["pandas", "xarray"])
    def test_default_integer_labels_are_positional_and_extras_are_rejected(
        self, package
    ):
        pd = pytest.importorskip("pandas")
        make_table = getattr(
            pytest.importorskip(package), "DataArray", lambda frame: frame
        )
        frame = pd.DataFrame(draw_gaussian(50, 3))
        fit = fit_mle(make_table(frame))
        for mismatched in (
            frame.T,
            frame.drop(3).T,
            pd.DataFrame(draw_gaussian(9, 4)),
            frame[0],
        ):
            with pytest.raises(ValueError, match="the fit's 3 columns, got"):
                fit.score(make_table(mismatched))
        assert_allclose(fit.score(frame[[2, 0, 1]].assign(note="x")), fit.score(frame))
        # Labels other than 0, 1, 2... are names.
        assert fit_mle(frame[[1, 2]]).score(frame).shape == (50,)

    def test_pyarrow_tables_are_matched_by_name(self):
        pa = pytest.importorskip("pyarrow")
        assert_matched_by_name(pa.table)
        assert fit_mle(pa.table({"a": [1, 2, None, 5]})).n == 3

    def test_null_in_a_pyarrow_dictionary_column_is_missing(self):
        pa = pytest.importorskip("pyarrow")
        values = [1.0, 2, None, 5, 2]
        encoded = pa.chunked_array([values]).dictionary_encode()
        for representation in encoded, pa.table({"a": encoded}), {"a": encoded}:
            assert_is_scaled_mle(fit_mle(representation), np.c_[[1, 2, 5, 2]])

    @pytest.mark.parametrize("name", [None, "id"])
    def test_pandas_index_stored_in_pyarrow_is_not_fitted(self, name):
        pd = pytest.importorskip("pandas")
        pa = pytest.importorskip("pyarrow")
        frame = pd.DataFrame(draw_gaussian(30, 2), columns=["a", "b"]).sample(
            20, random_state=0
        )
        table = pa.Table.from_pandas(frame.rename_axis(name))
        assert len(table.column_names) == 3
        assert fit_mle(table).columns == ("a", "b")
        assert_allclose(fit_mle(table).score(table), fit_mle(frame).score(frame))
        assert fit_mle({"a": [1, 2, 4], "__index_level_0__": [9, 3, 5]}).columns == (
            "a",
        )

    def test_polars_struct_is_rejected(self):
        pl = pytest.importorskip("polars")
        a, b = draw_gaussian(30, 2).T
        struct = pl.DataFrame({"b": b, "a": a}).to_struct()
        for call in fit_mle, fit_mle({"a": a, "b": b}).score:
            with pytest.raises(ValueError, match="Series must be 1-D"):
                call(struct)

    def test_dask_array_is_flagged_blockwise(self):
        da = pytest.importorskip("dask.array")
        X = draw_gaussian(4003, 4)
        fit = fit_mcd(X[::4])
        lazy = da.asarray(X, chunks=(1000, 2))
        flags = lazy.rechunk({1: -1}).map_blocks(fit.flag, drop_axis=1, dtype=bool)
        assert_array_equal(flags.compute(), fit.flag(X))

    def test_xarray_is_matched_by_name(self):
        xr = pytest.importorskip("xarray")
        pd = pytest.importorskip("pandas")
        assert_matched_by_name(lambda c: xr.DataArray(pd.DataFrame(c)))
        assert_matched_by_name(lambda c: list(xr.DataArray(pd.DataFrame(c))))
        assert_matched_by_name(lambda c: pd.DataFrame(c).to_xarray())

    @parametrize_fit_function
    def test_data_frames_are_matched_by_name(self, frame_library, fit_function):
        X = draw_gaussian(50, 3)
        a, b, c = X.T
        model = fit_function(frame_library.DataFrame({"a": a, "b": b, "c": c}))
        expected = fit_function(X).score(X)
        assert model.columns == ("a", "b", "c")
        for extra in {}, {"more": a}, {"note": ["text"] * 50}:
            mixed = frame_library.DataFrame({"c": c, **extra, "a": a, "b": b})
            assert_allclose(model.score(mixed), expected)
            assert_allclose(model.explain(mixed), fit_function(X).explain(X))
            row = mixed.iloc[7] if hasattr(mixed, "iloc") else mixed.row(7, named=True)
            assert np.isscalar(model.score(row))
            assert model.score(row) == pytest.approx(expected[7])
        assert_allclose(model.score(X), expected)
        assert model.score(frame_library.Series(X[7]).to_numpy()) == pytest.approx(
            expected[7]
        )
        with pytest.raises(ValueError, match=r"column 'b' must .* missing"):
            model.score(frame_library.DataFrame({"a": a, "c": c}))

    def test_series_is_one_column(self, frame_library):
        a, b = draw_gaussian(50, 2).T
        frame = frame_library.DataFrame({"b": b, "a": a})
        expected = fit_mle(a).score(a)
        fit = fit_mle(frame["a"])
        assert fit.columns == ("a",)
        assert fit_mle(frame_library.Series(a)).columns is None
        for representation in frame, frame["a"], frame_library.Series(a):
            assert_allclose(fit.score(representation), expected)
        with pytest.raises(ValueError, match=r"column 'a' must .* missing"):
            fit.score(frame["b"])
        assert np.isscalar(fit_mle(draw_gaussian(9, 2)).score(frame["a"].head(2)))

    def test_missing_and_non_numeric_values_in_data_frames(self, frame_library):
        def make_frame(column):
            return frame_library.DataFrame({"a": [1.0, 5, 2, 4, 3], "b": column})

        for column in [1, 2, None, 4, 5], [True, False, None, True, True]:
            fit = fit_mle(make_frame(column))
            assert (fit.n, fit.observed_fraction) == (5, pytest.approx([1, 0.8]))
        dates = [datetime.datetime(2020, 1, day) for day in range(1, 6)]
        for column, kind in (list("vwxyz"), "text"), (dates, "datetime"):
            with pytest.raises(ValueError, match=f"row 0, column 'b' holds {kind}"):
                fit_mle(make_frame(column))

    def test_pandas_nullable_dtypes_and_duplicate_or_integer_labels(self):
        pd = pytest.importorskip("pandas")
        a, b = draw_gaussian(50, 2).T
        frame = pd.DataFrame({"a": a, "n": (9 * b).astype(int), "up": a > b})
        fit = fit_mle(frame.astype(float))
        nullable = frame.convert_dtypes()
        assert_allclose(fit_mle(nullable).score(nullable), fit.score(frame))
        assert fit.score(nullable.iloc[3]) == pytest.approx(fit.score(frame)[3])
        assert fit_mle(frame["a"]).score(frame.iloc[3]) == pytest.approx(
            fit_mle(a).score(a[3])
        )
        for name in frame:
            incomplete = nullable.copy()
            incomplete.loc[3, name] = pd.NA
            assert fit_mle(incomplete).n == 50
            expected = np.where(frame.columns == name, 49 / 50, 1)
            assert_allclose(fit_mle(incomplete).observed_fraction, expected)
            assert fit.explain(incomplete.iloc[3])[fit.columns.index(name)] == 0
        with pytest.raises(ValueError, match=r"column 'a' must .* repeated"):
            fit.score(frame[["a", "n", "up", "a"]])
        unused = pd.DataFrame(draw_gaussian(50, 2), columns=["x", "x"])
        assert_allclose(fit.score(pd.concat([unused, frame], axis=1)), fit.score(frame))
        numbered = pd.DataFrame(draw_gaussian(50, 2))
        loaded = anomaly.from_dict(json.loads(json.dumps(fit_mle(numbered).to_dict())))
        assert loaded.columns == (0, 1)
        assert loaded.score(numbered[[1, 0]].iloc[3]) == loaded.score(
            numbered.to_numpy()[3]
        )
        assert_allclose(
            loaded.score(numbered[[1, 0]]), fit_mle(numbered).score(numbered)
        )

    def test_pandas_labels_are_never_ignored(self):
        pd = pytest.importorskip("pandas")
        assert_matched_by_name(lambda c: [row for _, row in pd.DataFrame(c).iterrows()])
        for a, b in "ab", (0, 1):
            frame = pd.DataFrame(draw_gaussian(9, 2), columns=[a, b])
            fit = fit_mle(frame[[a]])
            assert fit.score(frame[[a]].iloc[3]) == fit.score(frame[a])[3]
            for other in frame[[b]].iloc[3], frame[b]:
                with pytest.raises(ValueError, match=rf"column {a!r} must .* missing"):
                    fit.score(other)
        with pytest.raises(ValueError, match="must have equal indexes"):
            fit_mle({"a": frame[a], "b": frame[b][::-1]})
        assert fit_mle(pd.Index([1.0, 2, 4])).n == 3
        by_city = pd.Series([1.0, 2, 4], index=["x", "y", "z"], name="a")
        assert fit_mle(by_city).score(by_city).shape == (3,)


class TestSerialization:
    """to_dict, from_dict, pickling and immutability."""

    def test_format_2_pickle_loads_with_unchanged_pvalues(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "anomaly", anomaly)
        mcd = load_pickle(FORMAT_2_PICKLE)
        nan = np.nan
        Y = [[1, 1, 2], [9, 0.5, 9.5], [6, nan, nan], [nan, 4, 9], [1, 1, 3]]
        new = [
            0.97418027947,
            1.63873187614e-12,
            1.57837835989e-07,
            1.11806790435e-06,
            0,
        ]
        raw = [
            0.94704218962,
            2.59816768761e-41,
            6.66168357961e-14,
            2.72290527890e-09,
            0,
        ]
        fitted = [
            0.97370909399,
            1.65291625501e-16,
            1.41242871073e-07,
            6.61532640370e-07,
        ]
        assert_allclose(mcd.pvalue(Y), new, rtol=1e-9)
        assert_allclose(mcd.raw.pvalue(Y), raw, rtol=1e-9)
        assert_allclose(mcd.pvalue(Y * 12, in_sample=True)[:4], fitted, rtol=1e-9)
        assert (mcd.n, len(mcd.support), mcd.columns) == (55, 31, ("a", "b", "total"))

    def test_format_1_model_loads(self):
        fit = anomaly.from_dict(json.loads(FORMAT_1))
        rows = {"total": [7, 8], "b": [4, 4], "a": [3, 3]}
        assert fit.score(rows).tolist() == [5, np.inf]
        assert_allclose(fit.pvalue(rows), [(43 / 48) ** 20, 0])
        added_fields = {"format": 3, "tail": None, "observed_fraction": 1.0}
        assert fit.to_dict() == json.loads(FORMAT_1) | added_fields
        with pytest.raises(ValueError, match="from_dict, which has no inliers"):
            fit.flag(rows, in_sample=True)

    def test_format_1_pickles_load_with_unchanged_pvalues(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "anomaly", anomaly)
        mcd, mle = load_pickle(FORMAT_1_PICKLE)
        X = {
            "a": [1, 2, 4, 3, 6, 5, 30, 2.5, 4.5],
            "b": [2, 1, 5, 3.5, 4, 7, -9, 3, 2.2],
        }
        for fit, fitted, new in [
            (
                mcd,
                [0.35537719355538505, 1.7966296271956766e-06],
                [0.0073389214503234105],
            ),
            (mcd.raw, [0.3686818323044008, 0.0], [1.0115513328457111e-29]),
            (mle, [0.4884529803384409, 1.3381298083563538e-06], [0.9038530262770204]),
        ]:
            assert_allclose(fit.pvalue(X, in_sample=True)[[0, 6]], fitted, rtol=1e-9)
            assert_allclose(fit.pvalue([[9, 0]]), new, rtol=1e-9)
        assert np.flatnonzero(~mcd.inliers).tolist() == [6]
        assert (len(mcd.support), mcd.columns) == (6, ("a", "b"))

    @pytest.mark.parametrize("parse_int", [int, float])
    def test_format_2_model_loads(self, parse_int):
        fit = anomaly.from_dict(json.loads(FORMAT_2, parse_int=parse_int))
        assert fit.pvalue({7: 4, 0: 3}) == pytest.approx(math.exp(-5 / 6))
        assert json.dumps(fit.to_dict(), sort_keys=True) == json.dumps(
            json.loads(FORMAT_2) | {"format": 3, "observed_fraction": 1.0},
            sort_keys=True,
        )

    @pytest.mark.parametrize("parse_int", [int, float])
    def test_format_3_model_loads(self, parse_int):
        fit = anomaly.from_dict(json.loads(FORMAT_3, parse_int=parse_int))
        n = 33.75  # the effective row count, 80 * 0.75^3
        expected = ((n + 1) / (n + 1 + 5)) ** (n / 2 - 1)
        assert fit.pvalue({"b": 4, "a": 3}) == pytest.approx(expected)
        assert fit.to_dict() == json.loads(FORMAT_3)

    def test_format_3_pickles_load_with_unchanged_pvalues(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "anomaly", anomaly)
        mcd, mle = load_pickle(FORMAT_3_PICKLE)
        Y = [[1, 1], [5, -2], [np.nan, 4]]
        for fit, expected in [
            (mcd, [0.56370157074, 2.910748956e-05, 0.00088461783974]),
            (mcd.raw, [0.45397476353, 1.0410382251e-63, 0.0017444479801]),
            (mle, [0.57728930078, 0.12391272454, 0.016099760787]),
        ]:
            assert_allclose(fit.pvalue(Y), expected, rtol=1e-9)
        fitted = [0.56370157074, 0, 1.3299117136e-07]
        assert_allclose(mcd.pvalue(Y * 10, in_sample=True)[:3], fitted, rtol=1e-9)
        assert (mcd.n, mle.n) == (29, 30)
        assert_allclose(mle.observed_fraction, [0.8, 0.9])

    @parametrize_all_fit_functions
    def test_round_tripped_incomplete_fit_gives_identical_pvalues(self, fit_function):
        Y = mask_cyclically(draw_gaussian(60, 3), 45)
        fit = fit_function(Y)
        for restored in round_trip_json(fit), pickle.loads(pickle.dumps(fit)):
            assert restored.observed_fraction.tolist() == [0.75] * 3
            assert_array_equal(restored.pvalue(Y), fit.pvalue(Y))
            assert_array_equal(restored.impute(Y), fit.impute(Y))

    @given(tables(), st.booleans())
    def test_round_tripped_fits_give_identical_pvalues(self, X, is_degenerate):
        fits = [fit_mcd_quickly(X, True)] * (not is_degenerate)
        X = np.c_[X, 2 * X[:, 0], np.geomspace(1, 1e3, len(X))] if is_degenerate else X
        for fit in [*fits, fit_mle(X), fit_mcd(X), fit_mcd(X).raw]:
            for restored in (
                round_trip_json(fit),
                pickle.loads(pickle.dumps(fit)),
                copy.deepcopy(fit),
            ):
                assert_array_equal(restored.pvalue(X), fit.pvalue(X))
                assert_array_equal(restored.cov, fit.cov)
                assert not restored.mean.flags.writeable

    @pytest.mark.parametrize(
        ("key", "value", "message"),
        [
            ("format", 4, "'format'.* must be 1, 2 or 3, got 4"),
            ("mean", [1, None, 3], "'mean'.* finite numbers"),
            ("mean", [1, math.nan, 3], "'mean'.* finite numbers"),
            ("mean", [1, 2], "factor"),
            ("factor", [[1, 0, 0], [0, math.inf, 0], [0, 0, 1]], "'factor'.* finite"),
            ("factor", [[1, 0, 0], [1, 1, 0], [0, 0, 1]], "factor"),
            ("factor", [[1, 0, 0], [0, -1, 0], [0, 0, 1]], "factor"),
            ("factor", [[1, 0, 0], [0, 0, 1], [0, 0, 1]], "factor"),
            ("factor", [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]], "factor"),
            ("n", 2, "'n'"),
            ("n", 42.5, "'n'"),
            ("n", "42", "'n'"),
            ("method", "other", "method"),
            ("columns", ["a", "b"], "columns'"),
            ("columns", ["a", "b", "a"], "columns'"),
            ("columns", "abc", "columns'"),
            ("tail", [1, 0], "tail"),
            ("tail", [1, 2, 3], "tail"),
            ("observed_fraction", 0, "'observed_fraction' must be 1, or 3 numbers"),
            ("observed_fraction", [1, 1, 0], "'observed_fraction' must be 1, or 3"),
            ("observed_fraction", [1, 1, 1.5], "'observed_fraction' must be 1, or 3"),
            ("observed_fraction", [1, 1], "'observed_fraction' must be 1, or 3"),
            ("observed_fraction", math.nan, "'observed_fraction' must be .* finite"),
            ("observed_fraction", "1", "'observed_fraction' must be 1, or 3"),
        ],
    )
    def test_invalid_saved_model_is_rejected(self, key, value, message):
        saved = anomaly.from_dict(json.loads(FORMAT_1)).to_dict()
        with pytest.raises(ValueError, match=message):
            anomaly.from_dict({**saved, key: value})
        del saved[key]
        with pytest.raises(
            ValueError, match=rf"not a valid saved fit.*'{key}'|'format'.*got None"
        ):
            anomaly.from_dict(saved)

    def test_fits_are_read_only_and_have_a_short_repr(self):
        fit = pickle.loads(pickle.dumps(fit_mcd(HBK)))
        for array in (
            fit.mean,
            fit.cov,
            fit.factor,
            fit.support,
            fit.inliers,
            fit.raw.cov,
        ):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
        for target, name in (fit, "support"), (fit.raw, "cov"):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(target, name, None)
        assert len({fit, fit.raw, fit}) == 2
        assert (
            repr(fit) == "<MCD mcd: n=61 inliers of 75 rows, p=3, rank=3, null=F/Beta>"
        )
        assert repr(fit.raw) == "<Gaussian raw: n=39, p=3, rank=3, null=chi-square>"
        large_p_fit = fit_mle(
            {f"c{j}": column for j, column in enumerate(draw_gaussian(99, 40).T)}
        )
        assert re.search(r"columns=\[c0, c1, .{,30} more\]>$", repr(large_p_fit))


class TestProjectFiles:
    """Vendoring, the README and the examples. Only the doctests apply to a copy."""

    @requires_project_files
    def test_module_can_be_vendored_under_any_name(self, tmp_path):
        (tmp_path / "app").mkdir()
        (tmp_path / "app" / "__init__.py").touch()
        shutil.copy(MODULE_PATH, tmp_path / "app" / "gauss.py")
        code = """
import importlib.util, pickle, sys
from app import gauss
spec = importlib.util.spec_from_file_location("by_path", "app/gauss.py")
by_path = importlib.util.module_from_spec(spec)
spec.loader.exec_module(by_path)
x = [*range(20), 99]
print(by_path.outliers(x).nonzero()[0], pickle.loads(pickle.dumps(gauss.fit_mcd(x))).n)
forbidden = {"anomaly", "scipy.stats", "pandas", "polars", "matplotlib", "sklearn"}
print(forbidden & set(sys.modules))
"""
        assert run_python(tmp_path, code) == "[20] 20\nset()\n"

    @requires_project_files
    def test_all_lists_the_public_names(self):
        names = vars(anomaly).items()
        defined = {
            key
            for key, value in names
            if getattr(value, "__module__", 0) == anomaly.__name__
            and not isinstance(value, typing.TypeAliasType)
        }
        assert set(anomaly.__all__) == {
            name for name in defined if not name.startswith("_")
        }

    @reference
    def test_doctests_pass(self):
        failed, attempted = doctest.testmod(anomaly)
        assert attempted or not IS_PROJECT_MODULE
        assert not failed

    @requires_project_files
    @pytest.mark.parametrize(
        "keyword", ["alpha=0.01", "mcd.fast_mcd", "contributions", "impute"]
    )
    def test_readme_code_prints_its_commented_output(self, tmp_path, keyword):
        code = get_readme_code(keyword)
        expected = re.findall(r"(?:print\(.*\)  |^)# (.*)", code, re.MULTILINE)
        assert expected
        assert run_readme_code(tmp_path, code) == expected

    @requires_project_files
    def test_readme_recipe_sorts_by_score_when_pvalues_underflow(self, tmp_path):
        injection = 'df.loc[[20, 30, 40], "fare"] = [1e9, 1e30, 1e12]\ndf["total"] = '
        code = get_readme_code("impute").replace('df["total"] = ', injection)
        rows = [line.split()[1] for line in run_readme_code(tmp_path, code)]
        assert list(dict.fromkeys(rows)) == ["9:", "30:", "40:", "20:", "7:"]

    @requires_project_files
    def test_readme_recipe_accepts_decimals_and_a_saved_index(self, tmp_path):
        code = get_readme_code("impute")
        changes = """from decimal import Decimal
df["tip"] = df["tip"].map(Decimal)
df.loc[3, "tip"] = None
df.insert(0, "Unnamed: 0", df.index)
fit = """
        lines = run_readme_code(tmp_path, code.replace("fit = ", changes))
        columns = [line.split()[1:3] for line in lines]
        assert columns == [["9:", "total"], ["7:", "tip"], ["7:", "total"]]

    @requires_project_files
    def test_readme_wrapper_runs_a_port_in_a_subprocess(self, monkeypatch):
        wrapper = load_readme_wrapper(TEST_DIRECTORY / ".ci" / "port.py")
        monkeypatch.setattr(anomaly, "fast_mcd", wrapper)
        assert run_fast_mcd(HBK, starts=30, rng=2**31 - 1).inliers.min() == 14
        for call, keyword, _ in INVALID_REFERENCE_CALLS["fast_mcd"]:
            with raises_explicit_value_error(keyword):
                call(wrapper)

    @requires_project_files
    def test_readme_wrapper_sends_non_finite_values_as_json_strings(self):
        echo = "import json; print(json.dumps({'error': input()}))"
        with pytest.raises(ValueError) as caught:
            load_readme_wrapper("-c", echo)(np.array([[0.1, np.nan, np.inf, -np.inf]]))
        request = json.loads(str(caught.value), parse_constant=pytest.fail)
        assert request["X"] == [[0.1, "NaN", "Infinity", "-Infinity"]]

    @requires_project_files
    @pytest.mark.parametrize(
        ("program", "expected_exception"),
        [
            ("raise ValueError('X must be finite')", subprocess.CalledProcessError),
            ("print('X must be finite')", RuntimeError),
            ("pass", RuntimeError),
        ],
    )
    def test_readme_wrapper_does_not_report_a_crash_as_value_error(
        self, program, expected_exception
    ):
        with pytest.raises(expected_exception):
            load_readme_wrapper("-c", program)(draw_with_element(np.nan))

    @requires_project_files
    def test_every_public_name_is_documented(self):
        text = read_project_file("README.md") + anomaly.__doc__
        assert [
            name for name in anomaly.__all__ if not re.search(rf"\b{name}\b", text)
        ] == []

    @requires_project_files
    def test_examples_print_the_expected_results(self, tmp_path):
        code = read_project_file("examples.py")
        text = run_python(
            tmp_path, "import sys; sys.modules['matplotlib'] = None\n" + code
        )

        def parse_rates(pattern):
            return [float(x) / 100 for x in re.findall(pattern + r" (\S+)% of", text)]

        def parse_counts(pattern):
            return [int(count) for count in re.findall(pattern, text)]

        assert "outliers(X) flags 40 of 40 outliers" in text
        flagged = re.findall(r"Row (\d+) is flagged.*score (.*)", text)
        assert flagged == [("100", "38.1338"), ("101", "24.1974"), ("102", "27.0520")]
        outcomes = re.findall(r"(M..): uncontaminated .* classes are (\w+)\.", text)
        assert outcomes == [("MLE", "overlapping"), ("MCD", "separated")]
        assert "1.0% is 6.6349" in text
        assert "15.7% is 2.0" in text
        assert "8.97e+58" in text
        textbook, default = parse_rates("At a nominal 1%, .* flags")
        assert default < 0.02 < 0.05 < textbook
        chi2, scaled_chi2, log_scale = parse_counts(
            r"10 of 10 outliers and (\d+) of 1990"
        )
        assert chi2 > 2 * scaled_chi2 > 2 * log_scale
        assert re.search(
            r"4 columns, outliers flags 5 of 5 outliers and [0-3] of 75", text
        )
        assert "The reweighted estimate flags 40 of 40 outliers" in text
        assert "it flags 100 of 100 outliers" in text
        log_dets = [float(x) for x in re.findall(r"log-determinant (\S+),", text)]
        assert len(log_dets) > 2
        assert log_dets == sorted(set(log_dets), reverse=True)
        alarms = re.findall(r"Alarm at row (\d+).*: (\w+)", text)
        temperature_alarms = [(str(i), "temperature") for i in (47, 48, 49)]
        assert alarms == [("20", "current"), *temperature_alarms]
        assert "no longer flagged without columns [2, 5]" in text
        assert (
            len(re.findall(r"flags [01]\.\d% of its rows.*finds no outlier", text)) == 2
        )
        theoretical, training, held_out = parse_rates("A 1% threshold from .* flags")
        assert 0.005 < held_out < 0.02 < 0.1 < min(theoretical, training)
        changed = parse_counts(r"; (\d+) changed")
        assert changed[:5] == [0] * 5 and changed[5] > 10
        original_scale, log_scale = parse_counts(r"outliers of 20 .* scale, (\d+) of")
        assert log_scale < original_scale == 10
        assert 0.005 < parse_rates("1e-6 flags")[0] < 0.03
        assert "highest include 10 of the 10 outliers" in text
        (detected,) = parse_counts(r"observed value, and flags (\d+) of 100")
        (false_positives,) = parse_counts(r"observed value, and flags .* (\d+) of 900")
        (detected_after_imputation,) = parse_counts(r"medians flags (\d+) of 100")
        assert detected > 90 and false_positives < 18 and detected_after_imputation < 20
        errors = re.findall(r"error of imputation by (\S+) is (\d+\.\d)", text)
        assert [name for name, _ in errors] == ["fit.impute", "medians"]
        assert float(errors[0][1]) < 0.5 * float(errors[1][1])
        has_sklearn = importlib.util.find_spec("sklearn")
        assert ("predicts [ 1 -1]" if has_sklearn else "requires scikit-learn") in text
        assert run_python(tmp_path, code, "iris").count("==") == 1

    @requires_project_files
    def test_example_detector_passes_scikit_learn_checks(self, tmp_path):
        pytest.importorskip("sklearn")
        shutil.copy(TEST_DIRECTORY / "examples.py", tmp_path)
        code = """
import examples
from sklearn.utils.estimator_checks import check_estimator
Detector = examples.Detector = examples.make_detector_class()
Detector.__qualname__ = "Detector"
print({result["status"] for result in check_estimator(Detector(), on_skip=None)})
"""
        assert "passed" in run_python(tmp_path, code)

    @requires_project_files
    def test_examples_write_all_figures(self, tmp_path):
        pytest.importorskip("matplotlib")
        run_python(tmp_path, read_project_file("examples.py"), "--plots", "out")
        suffixes = sorted(
            path.suffix for path in (tmp_path / "out").iterdir() if path.stat().st_size
        )
        assert suffixes == [".gif"] * 2 + [".png"] * 9
