"""The schedule, on scripted Δ-values instead of training."""

import numpy as np
import pytest

from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.monitor import Evaluation
from keras_powersfa.estimator.training.schedule import Schedule


def run_schedule(deltas, max_epochs=200, network_count=1, log_error=np.inf):
    """Return the schedule and the epoch whose weights it keeps. `deltas[0]` is before training."""
    evaluations = (
        Evaluation(*[np.tile([delta, 4.0], (network_count, 1))] * 2, log_error)
        for delta in [*deltas, *[deltas[-1]] * max_epochs]
    )
    settings = Settings(1, 1, None, None, None, max_epochs, False, 0)
    schedule, epoch = Schedule(next(evaluations), 0.01, settings), 0
    while epoch < schedule.decay_epochs.stop:
        kept_epoch = schedule.end_epoch(epoch, next(evaluations), epoch)
        epoch += 1
    return schedule, kept_epoch


def test_the_rate_warms_up_and_decays_after_a_stall():
    schedule, kept_epoch = run_schedule([2, 1, 0.5, 0.25])
    rates = np.ravel([schedule.get_rates(epoch, 2) for epoch in range(schedule.decay_epochs.stop)])
    expected = np.r_[0.04, 0.04, 0.2, 0.2, [1] * 10, np.arange(12, 0, -1) / 12]
    np.testing.assert_allclose(rates, 0.01 * expected)
    assert kept_epoch == 12
    assert schedule.has_converged
    assert schedule.history["loss"][:3] == [1, 0.5, 0.25]


def test_epochs_that_overfit_are_undone():
    assert run_schedule([2, 1, 0.5, 0.7, 0.9])[1] == 1


@pytest.mark.parametrize("max_epochs", [1, 2, 3, 10])
def test_training_stops_at_max_epochs(max_epochs):
    schedule, _ = run_schedule(0.5 ** np.arange(20), max_epochs, network_count=4)
    assert not schedule.has_converged
    assert schedule.decay_epochs.stop == max_epochs


@pytest.mark.parametrize(("improving_epochs", "expected"), [(12, True), (20, False)])
def test_convergence_is_decided_at_the_last_epoch(improving_epochs, expected):
    schedule, _ = run_schedule(0.5 ** np.arange(improving_epochs + 1), max_epochs=20)
    assert schedule.has_converged == expected


def test_several_networks_have_a_shorter_timeout():
    assert run_schedule([2, 1, 0.5, 0.25], network_count=4)[0].decay_epochs == range(5, 8)


@pytest.mark.parametrize(("log_error", "expected_start"), [(0.01, 10), (0.1, 4)])
def test_small_gains_are_progress_if_they_exceed_the_sampling_error(log_error, expected_start):
    deltas = [2, 1, *(0.5 * 0.98 ** np.arange(7))]
    schedule, _ = run_schedule(deltas, network_count=4, log_error=log_error)
    assert schedule.decay_epochs.start == expected_start


def test_a_plateau_at_the_delta_of_noise_does_not_end_the_training():
    assert run_schedule([2, *[1.9] * 10, 0.1], network_count=4)[0].decay_epochs.start == 13
    assert run_schedule([2, *[1.4] * 10, 0.1], network_count=4)[0].decay_epochs.start == 3


def test_training_that_only_harms_is_an_error():
    with pytest.raises(ValueError, match=r"diverged.*`learning_rate`"):
        run_schedule([0.5, 4])
