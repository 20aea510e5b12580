import json
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from oracles import solve_reference_sfa
from scipy import linalg

from keras_powersfa.datasets.trigonometric import trigonometric_series
from keras_powersfa.paper import architectures, iterations, linear, nonlinear, warm_start
from keras_powersfa.paper.harness.training import TrainingConfig
from keras_powersfa.paper.synthetic import compute_raw_output, make_sampler_factory


@pytest.mark.parametrize(
    ("build_network", "widths"),
    [
        (architectures.build_quadratic_network, [33, 594, 33, 594, 33, 594, 5, 5]),
        (architectures.build_tanh_network, [100, 100, 100, 5, 5]),
    ],
)
def test_networks_have_the_widths_of_appendix_b(build_network, widths):
    assert [layer.output.shape[-1] for layer in build_network().layers] == widths


def test_raw_output_includes_the_whitening_error_and_disables_dropout():
    x = np.random.default_rng(0).normal(size=(9000, 4))  # more than one chunk of rows
    keras.utils.set_random_seed(0)
    model = architectures.build_tanh_network(
        4, 3, constraint=architectures.build_constraint("power", 1, 0), input_dropout=0.5
    )

    raw = compute_raw_output(model, x)

    assert np.abs(np.cov(raw.T) - np.eye(3)).max() > 0.05
    inference = np.column_stack([keras.ops.convert_to_numpy(model(x)), np.ones(len(x))])
    np.testing.assert_allclose(inference @ linalg.lstsq(inference, raw)[0], raw, atol=1e-3)


def test_training_rounds_the_steps_up_to_whole_epochs():
    # The only test here that trains with the experiments' own compile options.
    keras.utils.set_random_seed(0)
    model = architectures.build_network(6, 2, constraint=keras.layers.Identity())
    make_batches = make_sampler_factory(trigonometric_series(200, degree=3, dimension=6), seed=0)

    losses = TrainingConfig(steps=25, batch_size=64, epoch_steps=10).train_model(
        model, make_batches
    )

    assert len(losses) == 3 and losses[-1] < losses[0]
    assert int(model.optimizer.iterations.numpy()) == 30


@pytest.mark.usefixtures("disable_xla")
@pytest.mark.slow
def test_linear_experiment_shows_what_each_constraint_does(tmp_path, monkeypatch):
    config = TrainingConfig(steps=300, batch_size=256, learning_rate=0.05, clipnorm=1)
    settings = linear.Settings(
        n_steps=1000, degree=3, dimension=6, feature_weights=(4, 3, 2, 1), paper=config, ours=config
    )
    monkeypatch.setattr(linear, "QUICK", settings)

    summary = linear.run_experiment(tmp_path, quick=True)["summary"]

    x = trigonometric_series(1000, degree=3, dimension=6)
    steps = np.diff(x, axis=0)
    expected_deltas = linalg.eigvalsh(steps.T @ steps / len(steps), np.cov(x.T, bias=True))[:4]
    np.testing.assert_allclose(summary["closed_form"]["deltas"], expected_deltas, rtol=2e-3)
    for name in ("power", "exact"):
        assert summary[name]["mean_delta"] == pytest.approx(expected_deltas.mean(), rel=0.02)
        assert summary[name]["off_diagonal_covariance"] < 0.02
    assert summary["unconstrained"]["mean_variance"] < 0.01
    assert summary["unit_variance"]["mean_variance"] == pytest.approx(1, abs=1e-3)
    assert summary["unit_variance"]["off_diagonal_covariance"] > 0.3
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.usefixtures("disable_xla")
@pytest.mark.slow
def test_table_1_scores_fresh_noise_and_resumes(tmp_path, monkeypatch):
    config = TrainingConfig(steps=100, batch_size=128)
    settings = nonlinear.Settings(n_steps=1000, degree=5, n_runs=1, power=config, best=config)
    monkeypatch.setattr(nonlinear, "QUICK", settings)
    monkeypatch.setattr(nonlinear, "NETWORKS", {"tanh": architectures.build_tanh_network})

    summary = nonlinear.run_experiment(tmp_path, quick=True)["summary"]

    for scores in summary["table1"]["tanh"].values():
        raw, whitened, fresh_noise = (
            scores[f"{s}_delta"]["mean"] for s in ("raw", "whitened", "fresh_noise")
        )
        assert raw == pytest.approx(whitened, rel=0.02)
        assert 0 < whitened < fresh_noise < 2
    closed_forms = [
        summary["table1"]["tanh"]["closed_form"],
        *summary["other_readings"]["tanh"].values(),
    ]
    assert len({scores["raw_delta"]["mean"] for scores in closed_forms}) == 3

    monkeypatch.setattr(nonlinear, "_run_trial", lambda *_: pytest.fail("a trial was repeated"))
    assert nonlinear.run_experiment(tmp_path, quick=True)["summary"] == summary


@pytest.mark.usefixtures("run_eagerly")
@pytest.mark.slow
def test_warm_start_begins_at_the_greedy_solution(tmp_path, monkeypatch):
    # One step, so each network stays close to its initial weights.
    config = TrainingConfig(steps=1, batch_size=1000)
    settings = warm_start.Settings(
        n_steps=1000,
        degree=10,
        dimension=12,
        linear_feature_count=5,
        linear_training=config,
        run_count=1,
        tanh_width=8,
        training=config,
    )
    monkeypatch.setattr(warm_start, "QUICK", settings)
    monkeypatch.setattr(warm_start, "NETWORKS", ("tanh",))

    summary = warm_start.run_experiment(tmp_path, quick=True)["summary"]

    deltas = {
        method: scores["whitened_delta"]["mean"]
        for method, scores in summary["table1"]["tanh"].items()
    }
    greedy_delta = deltas["closed_form"]
    assert deltas["greedy_start"] == pytest.approx(greedy_delta, rel=0.02)
    assert deltas["random_start"] > 1.2 * greedy_delta
    assert summary["other_noise"]["tanh"]["closed_form"]["whitened_delta"]["mean"] > greedy_delta
    power_deltas = summary["linear"]["power_zca"]["deltas"]
    assert power_deltas == sorted(power_deltas)
    assert len(list(tmp_path.glob("*.png"))) == 4


@pytest.mark.usefixtures("run_eagerly")
@pytest.mark.slow
def test_iteration_study_covers_batches_that_only_gamma_allows(tmp_path, monkeypatch, capsys):
    settings = iterations.Settings(
        n_features=3,
        n_trials=1,
        iterations=(1,),
        n_gamma_trials=1,
        gammas=(0.0, 0.5),
        gamma_batch_sizes=(4,),
        paper=TrainingConfig(steps=5, batch_size=64),
        ours=TrainingConfig(steps=5, batch_size=64),
    )
    monkeypatch.setattr(iterations, "QUICK", settings)

    iterations.run_experiment(tmp_path, quick=True)

    summary = json.loads((tmp_path / "results.json").read_text())["summary"]
    assert summary["exact"]["covariance"]["max"] < 1e-4
    assert summary["iterations"]["1"]["covariance"]["min"] > 1e-2
    assert list(summary["gamma"]["4"]) == ["0.5"]
    assert summary["gamma"]["4"]["0.5"]["ratio_to_optimum"]["min"] > 1
    assert "rejected" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_iteration_study_scores_a_trial_whose_raw_output_is_rank_deficient():
    def build_constraint(seed):
        return keras.layers.Lambda(lambda y: y[:, :1] * np.ones(3, "float32"))

    models = []
    no_training = SimpleNamespace(train_model=lambda model, _: models.append(model))
    scores = iterations._run_trial(build_constraint, no_training, 3, seed=0)

    x = trigonometric_series(seed=0)
    kernel = keras.ops.convert_to_numpy(models[0].layers[0].kernel)
    expected = solve_reference_sfa(x @ kernel)[0].mean() / solve_reference_sfa(x)[0][:3].mean()
    assert scores["ratio_to_optimum"] == pytest.approx(expected, rel=1e-3)
