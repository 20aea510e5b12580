"""Error and fit time of `PowerSFA` and other tools, on problems with known solutions.

Usage: python benchmarks/accuracy.py [--seeds 5] [--peer-seeds 2] [--only ours|peers] [PROBLEM ...]

Requires benchmarks/requirements.txt, and POWERSFA_DATA for alanine dipeptide.
"""

import argparse
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import peers
from problems import PROBLEMS
from timing import print_header, print_row

LEARNING_RATES = (1e-3, 3e-3, 1e-2)
TUNING_SEED = 50


class TrialResult(NamedTuple):
    error: float  # Infinite if the tool raised an exception.
    fit_seconds: float


def run_trial(fit, problem, seed):
    start = time.perf_counter()
    try:
        transform = fit(problem, seed)
        fit_seconds = time.perf_counter() - start
        return TrialResult(problem.compute_error(transform), fit_seconds)
    except (ValueError, RuntimeError):
        return TrialResult(np.inf, time.perf_counter() - start)


def tune_learning_rate(fit, make_problem):
    """Return `fit` bound to the learning rate with the lowest error on `TUNING_SEED`."""
    problem = make_problem(TUNING_SEED)
    candidates = [partial(fit, learning_rate=rate) for rate in LEARNING_RATES]
    return min(candidates, key=lambda candidate: run_trial(candidate, problem, TUNING_SEED).error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, default=2)
    parser.add_argument("--only", choices=["ours", "peers"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header("problem", "tool", "error per seed", "median", "first fit, s", "later fits, s")
    for name in options.problems:
        tools = {} if options.only == "peers" else {"PowerSFA": peers.fit_power_sfa}
        if options.only != "ours":
            tools["linear SFA"] = peers.fit_linear_sfa
            tools["VAMPNet"] = tune_learning_rate(peers.fit_vampnet, PROBLEMS[name])
            tools["DeepTICA"] = tune_learning_rate(peers.fit_deep_tica, PROBLEMS[name])
            if name == "alanine":
                tools["VAMPNet, as documented"] = peers.fit_vampnet_as_documented
        problems = [PROBLEMS[name](seed) for seed in range(options.seeds)]
        # Interleave the tools, so that drift in the machine's speed affects them equally.
        results = {tool: [] for tool in tools}
        for seed, problem in enumerate(problems):
            for tool, fit in tools.items():
                if tool == "PowerSFA" or name == "alanine" or seed < options.peer_seeds:
                    results[tool].append(run_trial(fit, problem, seed))
        for tool, trials in results.items():
            errors = [trial.error for trial in trials]
            first_time, *later_times = [trial.fit_seconds for trial in trials]
            error_list = ", ".join(f"{error:.3g}" for error in errors)
            print_row(name, tool, error_list, np.median(errors), first_time, np.median(later_times))


if __name__ == "__main__":
    main()
