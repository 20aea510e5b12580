"""The closed-form baselines compared with reference solutions in SciPy."""

import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from oracles import get_expected_failed_checks, get_paired_rows
from scipy import linalg, signal, sparse
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_powersfa._data import chunking
from keras_powersfa.baselines import (
    GraphSFA,
    HierarchicalSFA,
    LayerwiseSFA,
    LinearSFA,
    QuadraticSFA,
    _training,
)
from keras_powersfa.baselines._mdp import mdp


def make_series(row_count=1500, column_count=5, seed=0):
    """Mixed autoregressive sources with well separated time scales."""
    rng = np.random.default_rng(seed)
    decays = np.linspace(0.98, 0.1, column_count)
    sources = [signal.lfilter([1], [1, -a], rng.normal(size=row_count)) for a in decays]
    return np.column_stack(sources) @ linalg.qr(rng.normal(size=(column_count, column_count)))[0]


def solve_scipy_sfa(x, component_count, differences=None):
    """SFA over the first axis; further leading axes share the solution."""
    differences = np.diff(x, axis=0) if differences is None else differences
    differences, rows = differences.reshape(-1, x.shape[-1]), x.reshape(-1, x.shape[-1])
    deltas, weights = linalg.eigh(
        differences.T @ differences / len(differences), np.cov(rows.T, bias=True)
    )
    return (x - rows.mean(axis=0)) @ weights[:, :component_count], deltas[:component_count]


def expand_quadratically(x, unit_norm=False):
    i, j = np.triu_indices(x.shape[-1])
    terms = np.concatenate([x, x[..., i] * x[..., j]], axis=-1)
    return terms / linalg.norm(terms, axis=-1, keepdims=True) if unit_norm else terms


def solve_scipy_layerwise_sfa(x, component_count, widths, nonlinearity):
    for width in widths:
        x = nonlinearity(solve_scipy_sfa(x, width)[0])
    return solve_scipy_sfa(x, component_count)


def assert_equal_up_to_sign(features, expected, atol=1e-6):
    assert_allclose(features * np.sign((features * expected).sum(axis=0)), expected, atol=atol)


class ChainSFA(GraphSFA):
    """`GraphSFA` on the path graph of the rows, which is equivalent to `LinearSFA`."""

    def fit_transform(self, x):
        chain = sparse.eye_array(len(x), k=1)
        return super().fit_transform(x, chain + chain.T)


BASELINES = {
    "linear": (LinearSFA, solve_scipy_sfa),
    "graph": (ChainSFA, solve_scipy_sfa),
    "quadratic": (
        QuadraticSFA,
        lambda x, component_count: solve_scipy_sfa(expand_quadratically(x), component_count),
    ),
    "layerwise": (
        partial(LayerwiseSFA, widths=(4, 3)),
        partial(solve_scipy_layerwise_sfa, widths=(4, 3), nonlinearity=expand_quadratically),
    ),
    "unit norm": (
        partial(LayerwiseSFA, widths=(4, 3), unit_norm=True),
        partial(
            solve_scipy_layerwise_sfa,
            widths=(4, 3),
            nonlinearity=partial(expand_quadratically, unit_norm=True),
        ),
    ),
    "tanh": (
        partial(LayerwiseSFA, nonlinearity="tanh"),
        partial(solve_scipy_layerwise_sfa, widths=(5, 5, 5), nonlinearity=np.tanh),
    ),
}
# Each transform preserves the span of the columns, and so the features. The tolerance beside it is
# larger where the transform itself rounds the input.
INPUT_TRANSFORMS = {
    "identity": (lambda x: x, 1e-6),
    "integers": (lambda x: x.astype(np.int16), 1e-6),
    "offset": (lambda x: x + 1e9, 1e-4),
    "tiny": (lambda x: x * 1e-30, 1e-6),
    "mixed units": (lambda x: x * np.logspace(-8, 8, 5), 1e-6),
    "reversed columns": (lambda x: x[:, ::-1], 1e-6),
    "constant": (lambda x: np.c_[0 * x[:, 0], x, np.full(len(x), 0.1)], 1e-6),
    "dependent": (lambda x: np.c_[x[:, 2], x, x @ [0.3, 0.1, 0, 2, 1]], 1e-6),
    "float32": (lambda x: np.float32(np.c_[x, x[:, 0] / 3 + x[:, 1]] / 70), 1e-4),
    "float32 offset": (lambda x: np.float32(np.c_[x, x[:, 0] / 3 + x[:, 1]] / 7 + 1e4), 2e-2),
}


@pytest.mark.parametrize("transform_name", INPUT_TRANSFORMS)
@pytest.mark.parametrize("kind", BASELINES)
def test_matches_scipy_with_signs_invariant_to_input_transforms(kind, transform_name):
    (make_model, solve_reference), (transform, atol) = (
        BASELINES[kind],
        INPUT_TRANSFORMS[transform_name],
    )
    x = np.round(100 * make_series())
    expected, deltas = solve_reference(x, 2)
    model = make_model(2)
    features = model.fit_transform(transform(x))
    assert_equal_up_to_sign(features, expected, atol)
    assert_allclose(model.delta_values_, deltas, rtol=atol)
    assert_allclose(features, make_model(2).fit_transform(x), atol=atol)


def test_linearly_dependent_column_adds_no_feature():
    for seed in range(100):
        x = make_series(200, seed=seed)
        padded = np.c_[x, x @ np.random.default_rng(seed).normal(size=5)]
        assert_equal_up_to_sign(LinearSFA(5).fit_transform(padded), solve_scipy_sfa(x, 5)[0])


def test_matches_mdp_sfa_node():
    x = make_series()
    node = mdp.nodes.SFANode(output_dim=3)
    node.train(x)
    # `SFANode` divides the covariance by N − 1, which scales its outputs by 1 − 1 / (2 N).
    assert_equal_up_to_sign(LinearSFA(3).fit_transform(x), node.execute(x), atol=3e-3)


def test_keeps_low_variance_directions_of_nearly_singular_data(data_dir):
    x = np.loadtxt(data_dir / "tennessee_eastman" / "d00.dat").T
    whitened = linalg.svd(x - x.mean(axis=0), full_matrices=False)[0]
    assert_allclose(LinearSFA(52).fit(x).delta_values_, solve_scipy_sfa(whitened, 52)[1], rtol=1e-6)


@pytest.mark.parametrize("lag", [1, 3, 40])
@pytest.mark.parametrize(("max_chunk_values", "max_cached_values"), [(2**22, 2**27), (150, 0)])
def test_pairs_span_chunks_but_not_recordings(
    monkeypatch, lag, max_chunk_values, max_cached_values
):
    monkeypatch.setattr(chunking, "_MAX_CHUNK_VALUES", max_chunk_values)
    monkeypatch.setattr(_training, "_MAX_CACHED_VALUES", max_cached_values)
    parts = np.split(make_series(600), [1, 4, 100, 101, 350])
    recordings = [part + offset for offset, part in enumerate(parts)]
    differences = np.concatenate(
        [expand_quadratically(r)[lag:] - expand_quadratically(r)[:-lag] for r in recordings]
    )
    expected, deltas = solve_scipy_sfa(
        expand_quadratically(get_paired_rows(recordings, lag)), 3, differences
    )
    model = QuadraticSFA(3, lag=lag)
    features = model.fit_transform(recordings)
    assert [len(part) for part in features] == [len(part) for part in parts]
    assert_equal_up_to_sign(get_paired_rows(features, lag), expected)
    assert_allclose(model.delta_values_, deltas)


def test_pairs_do_not_span_timestamp_gaps():
    x = make_series()
    times = np.flatnonzero(np.random.default_rng(0).random(len(x)) > 0.3)
    differences = np.diff(x[times], axis=0)[np.diff(times) == 1]
    paired = np.isin(times + 1, times) | np.isin(times - 1, times)
    features = LinearSFA(2).fit_transform(x[times], times=times)
    assert_equal_up_to_sign(features[paired], solve_scipy_sfa(x[times][paired], 2, differences)[0])


def test_default_widths_match_appendix_b():
    x = np.random.default_rng(0).normal(size=(800, 100))
    widths = {
        kind: [node.output_dim for layer in model.fit(x).flow_ for node in layer]
        for kind in ("quadratic", "tanh")
        for model in [LayerwiseSFA(5, nonlinearity=kind)]
    }
    assert widths == {"quadratic": [33, 594, 33, 594, 33, 594, 5], "tanh": [100] * 6 + [5]}


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_matrix])
def test_nodes_have_equal_weight_regardless_of_degree(convert):
    rng = np.random.default_rng(0)
    weights = np.triu(rng.random((30, 30)) ** 6 * np.arange(30), 1)
    weights += weights.T
    values, vectors = linalg.eigh(np.diag(weights.sum(axis=1)) - weights)
    model = GraphSFA(3)
    with pytest.warns(UserWarning, match="will not generalize"):
        features = model.fit_transform(np.eye(30), convert(weights))
    assert_equal_up_to_sign(features, vectors[:, 1:4] * np.sqrt(30))
    assert_allclose(model.delta_values_, 2 * 30 * values[1:4] / weights.sum())


def make_video(frame_count, *shape):
    pixels = make_series(frame_count, int(np.prod(shape)))
    return np.uint8(np.clip(128 + 12 * pixels, 0, 255)).reshape(frame_count, *shape)


@pytest.mark.parametrize("shape", [(8, 12), (12, 8, 2)])
def test_hierarchical_sfa_matches_scipy(monkeypatch, shape):
    monkeypatch.setattr(chunking, "_MAX_CHUNK_VALUES", 20_000)
    images, fields = make_video(400, *shape), [(4, 2), (3, 1)]

    def solve_quadratic_node(x, component_count):
        return solve_scipy_sfa(expand_quadratically(solve_scipy_sfa(x, 4)[0]), component_count)

    x = images.reshape(400, *shape[:2], -1).astype(float)
    for size, stride in fields:
        patches = sliding_window_view(x, (size, size), axis=(1, 2))[:, ::stride, ::stride]
        x = solve_quadratic_node(patches.reshape(*patches.shape[:3], -1), 4)[0].clip(-2, 2)
    expected, deltas = solve_quadratic_node(x.reshape(400, -1), 3)
    model = HierarchicalSFA(3, fields=fields, width=4, clip=2)
    assert_equal_up_to_sign(model.fit_transform(images), expected)
    assert_allclose(model.delta_values_, deltas)


def test_hierarchical_sfa_with_max_patches_recovers_blob_position(monkeypatch):
    monkeypatch.setattr(chunking, "_MAX_CHUNK_VALUES", 20_000)
    t = np.arange(3000)
    column, row = 12 + 7 * np.sin(t / 101), 12 + 7 * np.sin(t / 17)
    y, x = np.mgrid[:24, :24][..., None]
    images = np.uint8(255 * np.exp(-((x - column) ** 2 + (y - row) ** 2) / 30)).transpose(2, 0, 1)
    model = HierarchicalSFA(2, width=8, max_patches=6000).fit(images[:2000])
    assert abs(np.corrcoef(model.transform(images[2000:])[:, 0], column[2000:])[0, 1]) > 0.98


def test_default_fields_tile_every_size():
    for shape in [(side, 157 - side) for side in range(1, 157)]:
        for tiling in HierarchicalSFA(1)._compute_tilings(shape):
            assert not np.any(np.subtract(tiling.grid, tiling.size) % tiling.stride)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (LinearSFA(6), np.c_[make_series(), make_series()[:, 0]], "rank.*at most 5"),
        (
            LinearSFA(6),
            np.float32(np.c_[make_series(), make_series().sum(axis=1)] + 1e4),
            "at most 5",
        ),
        (LinearSFA(1), np.full((50, 3), 0.1), "constant"),
        (LinearSFA(1, lag=9), make_series(9), "lag"),
        (QuadraticSFA(2), np.arange(100) % 2, "rank.*at most 1"),
        (QuadraticSFA(21), make_series(), "rank.*at most 20"),
        (LayerwiseSFA(3, widths=[1]), make_series(), "rank.*at most 2"),
        (HierarchicalSFA(1), make_series(), "takes images"),
        (HierarchicalSFA(1, fields=[(10, 5)]), np.zeros((3, 156, 156)), "tile.*size 6 or 11"),
        (HierarchicalSFA(1, fields=[(2, 3)]), np.zeros((3, 8, 8)), "without gaps"),
        (HierarchicalSFA(1, fields=[(4, 2), (4, 2)]), np.zeros((3, 8, 8)), "3×3 input of layer 2"),
        (HierarchicalSFA(1, fields=[(2, 1)]), np.zeros((3, 48, 48)), "add a layer"),
    ],
)
def test_invalid_data_raises(model, x, message):
    with pytest.raises(ValueError, match=message):
        model.fit(x)


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: LinearSFA(0), "n_components"),
        (lambda: GraphSFA(2.5), "n_components"),
        (lambda: QuadraticSFA(1, lag=-1), "lag"),
        (lambda: LayerwiseSFA(1, nonlinearity="relu"), "nonlinearity"),
        (lambda: LayerwiseSFA(1, nonlinearity="tanh", unit_norm=True), "unit_norm"),
        (lambda: LayerwiseSFA(1, widths=33), "one number per hidden layer"),
        (lambda: LayerwiseSFA(1, widths=[500]), "memory"),
        (lambda: HierarchicalSFA(1, fields=(10, 5)), "pairs"),
        (lambda: HierarchicalSFA(600), "Raise `width`"),
        (lambda: LinearSFA(1).transform(make_series()), "not fitted"),
    ],
)
def test_invalid_arguments_raise(make_model, message):
    with pytest.raises(ValueError, match=message):
        model = make_model()
        model.fit(make_series(), np.ones((1500, 1500)) if isinstance(model, GraphSFA) else None)


@pytest.mark.parametrize(
    ("make_model", "column_count"), [(QuadraticSFA, 3000), (LinearSFA, 20_000)]
)
def test_oversized_problem_raises_before_allocation(make_model, column_count):
    x = np.zeros((10, column_count))
    tracemalloc.start()
    with pytest.raises(ValueError, match="memory"):
        make_model(2).fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_failed_fit_keeps_model_and_column_mismatch_raises():
    table = pd.DataFrame(make_series(), columns=list("abcde"))
    model = LinearSFA(2)
    features = model.fit_transform(table)
    with pytest.raises(ValueError, match="rank"):
        model.fit(table[["a"]])
    assert_allclose(model.transform(table), features)
    with pytest.raises(ValueError, match="olumns"):
        model.transform(table[list("bacde")])
    with pytest.raises(ValueError, match="X has 4 features"):
        model.transform(make_series(column_count=4))


# The expected failures assume that a weight equals repeating a row, which would change the pairs.
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [LinearSFA(), QuadraticSFA(), LayerwiseSFA(widths=(2,))],
    expected_failed_checks=get_expected_failed_checks,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipeline_target_is_ignored():
    x = make_series()
    target = 3 * solve_scipy_sfa(x, 1)[0][:, 0]
    assert make_pipeline(LinearSFA(1), Ridge()).fit(x, target).score(x, target) > 0.999


def test_flow_is_invertible_with_mixed_units():
    x = make_series() * np.logspace(-6, 6, 5) + np.logspace(-4, 8, 5)
    model = pickle.loads(pickle.dumps(LinearSFA(5).fit(x)))
    assert_allclose(model.flow_.inverse(model.transform(x)), x, rtol=1e-9)


LOAD_PICKLES_SCRIPT = """
import contextlib, inspect, pickle, sys
import numpy, scipy.linalg
modules = [numpy, numpy.linalg, scipy, scipy.linalg, inspect]
before = [dict(vars(module)) for module in modules]
with contextlib.suppress(AttributeError, TypeError):
    import mdp
for model, x, features in pickle.load(sys.stdin.buffer):
    numpy.testing.assert_allclose(model.transform(x), features, atol=1e-9)
for module, names in zip(modules, before):
    changed = [k for k, v in vars(module).items() if names.get(k, ...) is not v]
    assert all(inspect.ismodule(vars(module)[k]) for k in changed), changed
"""


@pytest.mark.slow
def test_pickles_load_in_new_process_without_patching_modules():
    x, images = make_series(), make_video(100, 12, 12)
    models = [
        (make_model(2).fit(x), x) for kind, (make_model, _) in BASELINES.items() if kind != "graph"
    ]
    models.append((GraphSFA(2).fit(x[:50], 1 - np.eye(50)), x))
    models.append((HierarchicalSFA(2, fields=[(4, 4)], width=3).fit(images), images))
    payload = pickle.dumps([(model, data, model.transform(data)) for model, data in models])
    child = subprocess.run(
        [sys.executable, "-c", LOAD_PICKLES_SCRIPT], input=payload, capture_output=True
    )
    assert child.returncode == 0, child.stderr.decode()
