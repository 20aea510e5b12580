import numpy as np
import pytest
from oracles import build_linear_model, make_autoregressive, solve_weighted_sfa, to_numpy

from keras_powersfa import PowerSFA, SeriesBatches, SlownessLoss, calibrate, delta_values
from keras_powersfa.baselines import HierarchicalSFA, LinearSFA, QuadraticSFA

RNG = np.random.default_rng(0)
RECORDINGS = [make_autoregressive(n, [0.9, 0.5, 0], n) + n / 100 for n in (300, 5, 7, 200)]
WEIGHTS = [
    RNG.exponential(size=len(recording)) * (RNG.random(len(recording)) > 0.1)
    for recording in RECORDINGS
]


def assert_white(features, weights, lag, atol=1e-4):
    mean, covariance, _ = solve_weighted_sfa(features, weights, lag)
    np.testing.assert_allclose(mean, 0, atol=atol)
    np.testing.assert_allclose(covariance, np.eye(len(mean)), atol=atol)


@pytest.mark.parametrize("lag", [1, 4])
def test_every_closed_form_matches_the_oracle(lag):
    expected, options = solve_weighted_sfa(RECORDINGS, WEIGHTS, lag)[2], {"sample_weight": WEIGHTS}
    np.testing.assert_allclose(delta_values(RECORDINGS, lag, whiten=True, **options), expected)
    np.testing.assert_allclose(
        LinearSFA(3, lag=lag).fit(RECORDINGS, **options).delta_values_, expected
    )
    assert_white(QuadraticSFA(3, lag=lag).fit_transform(RECORDINGS, **options), WEIGHTS, lag)
    model = build_linear_model(3, 3)
    deltas = calibrate(model, SeriesBatches(RECORDINGS, lag=lag, **options))
    np.testing.assert_allclose(deltas, expected, rtol=1e-4)
    assert_white([to_numpy(model(recording)) for recording in RECORDINGS], WEIGHTS, lag)


def test_hierarchical_sfa_is_white_under_sample_weights():
    frames = make_autoregressive(600, [0.8] * 256).reshape(600, 16, 16)
    weights = np.random.default_rng(0).exponential(size=600)
    assert_white([HierarchicalSFA(2).fit_transform(frames, sample_weight=weights)], [weights], 1)


def test_batches_are_unbiased():
    batches = SeriesBatches(RECORDINGS, lag=4, sample_weight=WEIGHTS, steps=200, seed=0)
    mean, covariance, _ = solve_weighted_sfa(RECORDINGS, WEIGHTS, 4)
    rows = np.concatenate([x for x, _ in batches])
    np.testing.assert_allclose(rows.mean(axis=0), mean, atol=0.01)
    np.testing.assert_allclose(np.cov(rows.T), covariance, atol=0.02)
    loss = np.mean([to_numpy(SlownessLoss()(target, x)) for x, target in batches])
    assert loss == pytest.approx(delta_values(RECORDINGS, 4, sample_weight=WEIGHTS).sum(), rel=0.01)


@pytest.mark.filterwarnings("ignore:.*still improving")
@pytest.mark.slow
def test_a_reweighted_double_well_is_white_under_its_weights():
    rng = np.random.default_rng(0)
    well = np.cumsum(rng.random(20_000) < 0.01) % 2
    x = np.c_[2 * well - 1 + 0.3 * rng.normal(size=20_000), rng.normal(size=20_000)]
    weights = np.where(well, 0.1, 0.9)
    y = PowerSFA(1, random_state=0, max_epochs=3).fit_transform(x, sample_weight=weights)
    assert_white([y], [weights], 1, atol=2e-3)
    assert abs(np.corrcoef(y[:, 0], well)[0, 1]) > 0.99


def test_rows_of_weight_zero_change_nothing():
    x, weights = np.r_[RECORDINGS[0], 1e6 * RECORDINGS[3]], np.r_[np.ones(299), np.zeros(201)]
    expected = delta_values(RECORDINGS[0], sample_weight=np.ones(300), whiten=True)
    np.testing.assert_allclose(delta_values(x, sample_weight=weights, whiten=True), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.full(300, -1), "negative at row 0"),
        (np.r_[1, np.nan, np.ones(298)], "In `sample_weight`: Found NaN"),
        (np.ones(299), "one entry per row"),
        (np.ones((300, 2)), "one number per row"),
        (np.zeros(300), "too few pairs"),
        (np.r_[1e9, np.ones(299)], "too few pairs"),
    ],
)
def test_invalid_sample_weight_raises(weights, message):
    with pytest.raises(ValueError, match=message):
        SeriesBatches(RECORDINGS[0], sample_weight=weights)
