"""The schedule, on scripted Δ-values instead of training."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras_powersfa.estimator.training.monitors import Evaluation

from keras_powersfa.estimator.settings import Settings
from keras_powersfa.estimator.training.schedule import AdaptiveSchedule


def run_schedule(deltas, max_epochs=200, network_count=1, log_error=np.inf):
    """Return the schedule and the epoch whose weights it keeps. `deltas[0]` is before training."""
    epoch_variable = keras.Variable(0.0)
    model = SimpleNamespace(
        trainable_variables=[epoch_variable],
        non_trainable_variables=[],
        optimizer=SimpleNamespace(variables=[]),
    )
    network = SimpleNamespace(model=model, unwhitened_model=model)
    values = (np.array([delta, 4.0]) for delta in [*deltas, *[deltas[-1]] * max_epochs])
    monitor = SimpleNamespace(evaluate_model=lambda _: Evaluation(*[next(values)] * 2, log_error))
    settings = Settings(1, 1, None, None, None, max_epochs, False, 0)
    schedule, epoch = AdaptiveSchedule(monitor, 0.01, settings, network_count), 0
    schedule.begin_training(network)
    while epoch < schedule.decay_epochs.stop:
        epoch_variable.assign(float(epoch))
        schedule.end_epoch(network, epoch)
        epoch += 1
    return schedule, int(epoch_variable.numpy())


def test_the_rate_warms_up_and_decays_after_a_stall():
    schedule, kept_epoch = run_schedule([2, 1, 0.5, 0.25])
    rates = [schedule.get_rate(epoch) for epoch in range(schedule.decay_epochs.stop)]
    decay = np.arange(5.5, 0, -1) / 6
    np.testing.assert_allclose(rates, 0.01 * np.r_[0.04, 0.2, [1] * 5, decay])
    assert kept_epoch == 12
    assert schedule.get_result().has_converged
    assert schedule.get_result().history["loss"][:3] == [1, 0.5, 0.25]


def test_epochs_that_overfit_are_undone():
    assert run_schedule([2, 1, 0.5, 0.7, 0.9])[1] == 1


@pytest.mark.parametrize("max_epochs", [1, 2, 3, 10])
def test_no_network_exceeds_max_epochs(max_epochs):
    schedule, _ = run_schedule(0.5 ** np.arange(20), max_epochs, network_count=4)
    assert not schedule.get_result().has_converged
    assert schedule.decay_epochs.stop == schedule.get_replay().decay_epochs.stop == max_epochs


def test_further_networks_skip_the_timeout():
    schedule, _ = run_schedule([2, 1, 0.5, 0.25], network_count=4)
    assert (schedule.decay_epochs, schedule.get_replay().decay_epochs) == (range(5, 8), range(3, 6))


@pytest.mark.parametrize(("log_error", "expected_epochs"), [(0.01, 8), (0.1, 2)])
def test_small_gains_are_progress_if_they_exceed_the_sampling_error(log_error, expected_epochs):
    deltas = [2, 1, *(0.5 * 0.98 ** np.arange(7))]
    schedule, _ = run_schedule(deltas, network_count=4, log_error=log_error)
    assert schedule.get_replay().decay_epochs.start == expected_epochs


def test_a_plateau_at_the_delta_of_noise_does_not_end_the_training():
    schedule, _ = run_schedule([2, *[1.9] * 6, 0.1], network_count=4)
    assert schedule.get_replay().decay_epochs.start == 7
    schedule, _ = run_schedule([2, 1.9], network_count=4)
    assert (schedule.decay_epochs.start, schedule.get_replay().decay_epochs.start) == (9, 2)


def test_training_that_only_harms_is_an_error():
    with pytest.raises(ValueError, match=r"diverged.*`learning_rate`"):
        run_schedule([0.5, 4])
