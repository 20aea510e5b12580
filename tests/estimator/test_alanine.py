"""Real molecular dynamics: eight runs to train, two to test."""

import keras
import numpy as np
import pytest
from alanine import load_alanine
from keras.layers import Dense
from oracles import solve_reference_sfa, to_numpy

from keras_powersfa import PowerSFA, SeriesBatches, SlownessLoss, Whitening, calibrate


def fit_custom_mlp(train):
    keras.utils.set_random_seed(0)
    rows = np.concatenate(train)
    scaling = keras.layers.Normalization(mean=rows.mean(0), variance=rows.var(0))
    model = keras.Sequential(
        [keras.Input((45,)), scaling, Dense(64, "elu"), Dense(64, "elu"), Dense(3), Whitening()]
    )
    model.compile("nadam", SlownessLoss(), steps_per_execution=20)
    batches = SeriesBatches(train, seed=0)
    model.fit(batches, epochs=10, verbose=0)
    calibrate(model, batches)
    return lambda x: to_numpy(model(x))


def fit_estimator(train):
    return PowerSFA(3, random_state=0).fit(train).transform


@pytest.mark.parametrize("fit", [fit_custom_mlp, fit_estimator])
@pytest.mark.slow
def test_beats_linear_sfa_and_separates_the_psi_basins(data_dir, fit):
    runs, psi = load_alanine(data_dir)
    train, test = runs[:8], runs[8:]
    projection = solve_reference_sfa(train)[1][:, :3]
    linear = solve_reference_sfa([run @ projection for run in test])[0].sum()
    features = list(map(fit(train), test))
    assert solve_reference_sfa(features)[0].sum() < 0.8 * linear
    angle = np.concatenate(psi[8:])
    in_basin = (angle > -2) & (angle < 1.3)
    assert abs(np.corrcoef(np.concatenate(features)[:, 0], in_basin)[0, 1]) > 0.98
