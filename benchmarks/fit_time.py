"""Processor time, peak memory and error of a first `PowerSFA.fit`, against another checkout.

Usage: python benchmarks/fit_time.py [--baseline DIRECTORY] [--peers] [--seeds 0 1] [PROBLEM ...]

Each fit runs in a new process, so its time includes compilation. Requires
benchmarks/requirements.txt, and POWERSFA_DATA for alanine and the phones.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from timing import print_header, print_row

PROBLEM_NAMES = [
    *("box 4", "box 16", "box 48", "bent", "wells", "prinz", "carrier", "alanine"),
    *("sine, correlated", "sine, noise", "sine, outlier", "anvil", "phones"),
]


def measure_fit(name, seed):
    """Return the error, the processor seconds of `fit`, and the peak resident megabytes."""
    from problems import PROBLEMS
    from tasks import measure_phones_accuracy
    from video import benchmark_noisy_anvil

    from keras_powersfa import PowerSFA

    costs = []

    class TimedPowerSFA(PowerSFA):
        def fit(self, *args, **kwargs):
            start = time.process_time()
            super().fit(*args, **kwargs)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            costs.extend([time.process_time() - start, peak])
            return self

    def make_estimator(count, **options):
        return TimedPowerSFA(count, random_state=seed, verbose=False, **options)

    if name == "anvil":
        error = benchmark_noisy_anvil(make_estimator, seed).error
    elif name == "phones":
        error = 100 - measure_phones_accuracy(make_estimator(16, window=64))
    else:
        problem = PROBLEMS[name](seed)
        sfa = make_estimator(problem.n_features, lag=problem.lag).fit(problem.runs)
        error = float(problem.compute_error(sfa.transform))
    return error, *costs


def measure_peer_fits(name, seed):
    """Return the processor seconds of VAMPNet and DeepTICA, which no learning rate changes."""
    import peers
    from problems import PROBLEMS

    if name not in PROBLEMS:
        return ["", ""]
    problem, seconds = PROBLEMS[name](seed), []
    for fit in (peers.fit_vampnet, peers.fit_deep_tica):
        fit(problem, seed, steps=1)  # Excludes the imports.
        start = time.process_time()
        fit(problem, seed)
        seconds.append(time.process_time() - start)
    return seconds


def run_process(checkout, name, seed, *options):
    command = [sys.executable, __file__, name, "--seeds", str(seed), "--in-process", *options]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    output = subprocess.check_output(command, env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEM_NAMES)
    parser.add_argument("--baseline", type=Path, help="a checkout of the commit to compare with")
    parser.add_argument("--peers", action="store_true", help="time those of accuracy.py too")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        warnings.simplefilter("ignore")
        measure = measure_peer_fits if options.peers else measure_fit
        print(json.dumps(measure(options.problems[0], options.seeds[0])))
        return
    checkouts = [Path(__file__).parents[1], *filter(None, [options.baseline])]
    columns = ["error", "seconds", "peak MB"] * len(checkouts)
    print_header("problem", "seed", *columns, *["VAMPNet, s", "DeepTICA, s"] * options.peers)
    ratios = []
    for name in options.problems:
        for seed in options.seeds:
            results = [run_process(checkout, name, seed) for checkout in checkouts]
            ratios.append(results[-1][1] / results[0][1])
            if options.peers:
                results.append(run_process(checkouts[0], name, seed, "--peers"))
            print_row(name, seed, *(cell for result in results for cell in result))
    if options.baseline:
        mean = np.exp(np.log(ratios).mean())
        print(f"\nBaseline time ÷ ours: geometric mean {mean:.2f}, minimum {min(ratios):.2f}")


if __name__ == "__main__":
    main()
