import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from keras_powersfa.estimator import neighbors
from keras_powersfa.estimator.neighbors import build_neighbor_graph, find_distinct_rows


def build_reference_graph(x, neighbor_count):
    ranks = cdist(x, x).argsort(axis=1).argsort(axis=1)
    directed = (ranks >= 1) & (ranks <= neighbor_count)
    return (directed / 2) + (directed.T / 2)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("width", [1, 3, 200])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_first_copy_of_each_row_is_kept(convert, width, scale):
    rng = np.random.default_rng(width)
    points = scale * (np.arange(50)[:, None] + rng.random((50, width)) / 2)
    # One row has most of the copies.
    labels = rng.permutation(np.repeat(np.arange(50), [3000, *rng.integers(1, 30, 49)]))
    expected = np.sort(np.unique(labels, return_index=True)[1])
    np.testing.assert_array_equal(find_distinct_rows(convert(points[labels])), expected)


def test_rounded_copies_are_merged():
    x = np.random.default_rng(0).normal(size=(100, 3))
    assert len(find_distinct_rows(np.r_[x, x.astype(np.float32)])) <= 102


@pytest.mark.parametrize("fraction", [0.001, 0.3])
def test_sentinel_values_do_not_merge_distinct_rows(fraction):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    x[: int(fraction * 1000), 0] = 1e7
    assert len(find_distinct_rows(x)) == 1000


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_the_graph_matches_a_brute_force_search(convert):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 40)) * (rng.random((80, 40)) < 0.3)
    x[:, 0] += 1e4
    x[0, 1] = 1e9
    graph = build_neighbor_graph(convert(x), 5).toarray()
    # The outlier's own neighbours are tied within rounding error.
    np.testing.assert_array_equal(graph[1:, 1:], build_reference_graph(x, 5)[1:, 1:])


@pytest.mark.parametrize("neighbor_count", [1, 5, 45, 149])
@pytest.mark.parametrize(("scale", "cluster_offset"), [(1, 0), (1, 1e3), (1e-25, 0), (1e17, 1e3)])
def test_wide_rows_match_a_brute_force_search(monkeypatch, neighbor_count, scale, cluster_offset):
    monkeypatch.setattr(neighbors, "_BLOCK_ROWS", 40)
    x = np.random.default_rng(0).normal(size=(150, 130))
    x[::3] += cluster_offset  # In float32, dot products lose the distances within this cluster.
    x = (scale * x).astype(np.float32)
    graph = build_neighbor_graph(x, neighbor_count).toarray()
    np.testing.assert_array_equal(graph, build_reference_graph(x, neighbor_count))


def test_sparse_rows_stay_sparse():
    x = sparse.random_array(
        (1000, 50_000), density=0.0005, format="csr", random_state=np.random.default_rng(0)
    )
    tracemalloc.start()
    build_neighbor_graph(x[find_distinct_rows(x)], 10)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 1000 * 50_000 / 10
