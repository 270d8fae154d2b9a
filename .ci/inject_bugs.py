"""Mutation-test the reference tests: inject each bug into a copy, and expect a failure.

By default the bugs are injected into port.py. With --reference they are injected into
Part I of anomaly.py. The exit status is 1 if any bug survives.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parent.parent
README_COMMAND = '["Rscript", "port.R"]'

type Mutation = tuple[str, str]  # a unique substring of the source, and its replacement

PORT_BUGS: dict[str, Mutation] = {
    "divisor n - 1": ("np.sqrt(self.row_count)", "np.sqrt(self.row_count - 1)"),
    "no raw factor": ("export_scaled(raw_factor)", "export_scaled(1)"),
    "no reweighted factor": ("export_scaled(reweighted_factor)", "export_scaled(1)"),
    "raw factor ignores h": ("(rank, h / n)", "(rank, (n + X.shape[1] + 1) // 2 / n)"),
    "wrong default h": ("(n + p + 1) // 2", "(n + p) // 2"),
    "wrong cutoff": ("_quantile(rank, 0.975)", "_quantile(rank, 0.99)"),
    "1-based indices": ("inliers=inliers.tolist()", "inliers=(inliers + 1).tolist()"),
    "no convergence": ("while next_fit.objective < fit.objective:", "while False:"),
    "starts of h rows": ("range(p + 1, h + 1)", "range(h, h + 1)"),
    "no shuffle": ("X[generator.sample(range(n), union_size)]", "X[:union_size]"),
    "last window skipped": ("range(n - h + 1)", "range(n - h)"),
    "p instead of the rank": ("max(raw.rank, 1)", "X.shape[1]"),
    "seed ignored": ("random.Random(seed)", "random.Random(0)"),
    "worst finalist": ("(converged)[0]", "(converged)[-1]"),
    "one finalist": ("sorted(by_objective)[:10]", "sorted(by_objective)[:1]"),
    "no finite check": ("if not np.isfinite(X).all():", "if False:"),
}
# These run as a program behind the README's wrapper, against the tests of validation.
WRAPPED_PORT_BUGS: dict[str, Mutation] = {
    "no finite check, as a program": PORT_BUGS["no finite check"],
    "no check for Infinity, as a program": (
        "not np.isfinite(X).all()",
        "np.isnan(X).any()",
    ),
}
REFERENCE_BUGS: dict[str, Mutation] = {
    "influence with 2 for p": ("q / p * (a - J)", "q / 2 * (a - J)"),
    "b2 with 2 for p": ("(P4 / P2 - 1) / p\n", "(P4 / P2 - 1) / 2\n"),
    "raw factor ignores h": ("(rank, h / n)", "(rank, min_h / n)"),
    "rng ignored": ("default_rng(rng)", "default_rng(0)"),
    "groups of the first rows": (
        "X[rng.choice(n, merged_size, replace=False)]",
        "X[:merged_size]",
    ),
    "no 5 p group size": ("max(GROUP_SIZE, 5 * p)", "GROUP_SIZE"),
    "unstable sort": ("argsort(stable=True)", "argsort()"),
    "ties broken by highest index": (
        "fit.score(X).argsort(stable=True)",
        "(-fit.score(X)).argsort(stable=True)[::-1]",
    ),
    "duplicate finalists": (
        "for i in order[:FINALIST_COUNT]",
        "for i in [order[0]] * 10",
    ),
    "one finalist": (
        "= search(X, h, starts, rng, model)",
        "= search(X, h, starts, rng, model)[:1]",
    ),
    "no finite check": ("if not largest < limit:", "if False:"),
    "no rounding tolerance": ("> self.n**0.5", "> 1"),
}


def make_wrapper_source(port_path: Path) -> str:
    """Return the README's wrapper, changed to run the Python program at `port_path`."""
    readme = (PROJECT_DIRECTORY / "README.md").read_text(encoding="utf-8")
    blocks: list[str] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    (wrapper,) = [block for block in blocks if README_COMMAND in block]
    return wrapper.replace(README_COMMAND, repr([sys.executable, str(port_path)]))


def is_bug_caught(source: str, mutation: Mutation, *, use_wrapper: bool) -> bool:
    """Return whether a reference test fails when `mutation` is applied to `source`."""
    original, replacement = mutation
    if (count := source.count(original)) != 1:
        raise ValueError(f"{original!r} must occur once in source, got {count} matches")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mutant.py")
        path.write_text(source.replace(original, replacement), encoding="utf-8")
        if use_wrapper:
            wrapper_source = make_wrapper_source(path)
            path = Path(directory, "wrapper.py")
            path.write_text(wrapper_source, encoding="utf-8")
        environment = os.environ | {
            "ANOMALY_FILE": str(path),
            "ANOMALY_PROFILE": "no_shrink",
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "pytest", "-x", "-m", "reference"]
        command += ["-p", "no:cacheprovider", "--tb=no"]
        if use_wrapper:
            command += ["-k", "TestReferenceArguments"]
        process = subprocess.run(
            command, cwd=PROJECT_DIRECTORY, env=environment, capture_output=True
        )
    return process.returncode == 1  # other nonzero codes are errors of pytest itself


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", action="store_true", help="mutate Part I")
    use_reference = parser.parse_args().reference
    path = PROJECT_DIRECTORY / ("anomaly.py" if use_reference else ".ci/port.py")
    source, _, _ = path.read_text(encoding="utf-8").partition("\n# Part II")
    bugs = REFERENCE_BUGS if use_reference else PORT_BUGS | WRAPPED_PORT_BUGS

    def check_bug(name: str) -> bool:
        return is_bug_caught(source, bugs[name], use_wrapper=name in WRAPPED_PORT_BUGS)

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        caught = list(executor.map(check_bug, bugs))
    for name, is_caught in zip(bugs, caught, strict=True):
        print("caught  " if is_caught else "SURVIVED", name)
    sys.exit(not all(caught))


if __name__ == "__main__":
    main()
