"""`PowerSFA` with its defaults against `HierarchicalSFA`, on videos with known poses.

Usage: python benchmarks/video.py [--seeds 3]
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from timing import print_header, print_row

from keras_powersfa import PowerSFA
from keras_powersfa.baselines import HierarchicalSFA
from keras_powersfa.datasets.drifting_window import drifting_window
from keras_powersfa.datasets.known import unexplained_variance
from keras_powersfa.paper.anvil.trials import run_estimator_trial
from keras_powersfa.paper.anvil.videos import Cameras, get_cameras, make_walks


class BenchmarkResult(NamedTuple):
    error: str
    fit_seconds: float


def benchmark_noisy_anvil(make_estimator, seed):
    """The error is the RMSE of the position and of the angle."""
    rng = np.random.default_rng(seed)

    def render_noisy_frames(camera, poses):
        frames = camera(poses)
        noise = 4 * rng.standard_normal(frames.shape, "float32")
        return (frames + noise).clip(0, 255).astype("uint8")

    cameras = get_cameras(48, "flower.jpg")
    noisy_cameras = Cameras(
        training=partial(render_noisy_frames, cameras.training),
        test=partial(render_noisy_frames, cameras.test),
    )
    walks = make_walks(50_000, 4000, seed)
    trial = run_estimator_trial(make_estimator(16), walks, noisy_cameras, [16])
    position_error = np.hypot(trial["x"], trial["y"]) / np.sqrt(2)
    return BenchmarkResult(f"{position_error:.1f}% {trial['angle']:.1f}°", trial["fit_seconds"])


def benchmark_drifting_window(frame_count, make_estimator, seed):
    """The error is the mean unexplained variance of cos(πx) and cos(πy)."""
    training_frames, _ = drifting_window(frame_count, seed=seed)
    test_frames, test_positions = drifting_window(20_000, seed=seed + 100)
    start_time = time.perf_counter()
    estimator = make_estimator(2).fit(training_frames)
    fit_seconds = time.perf_counter() - start_time
    errors = unexplained_variance(np.cos(np.pi * test_positions), estimator.transform(test_frames))
    return BenchmarkResult(f"{errors.mean():.3f}", fit_seconds)


VIDEOS = {
    "anvil on a photograph, with noise": benchmark_noisy_anvil,
    "drifting window": partial(benchmark_drifting_window, 20_000),
    "drifting window, short": partial(benchmark_drifting_window, 6000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", default=list(VIDEOS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print_header("video", "seed", "PowerSFA", "HierarchicalSFA", "seconds", "÷ HierarchicalSFA's")
    for name in options.videos:
        for seed in range(options.seeds):
            result = VIDEOS[name](partial(PowerSFA, random_state=seed, verbose=False), seed)
            baseline = VIDEOS[name](HierarchicalSFA, seed)
            time_ratio = result.fit_seconds / baseline.fit_seconds
            print_row(name, seed, result.error, baseline.error, result.fit_seconds, time_ratio)
