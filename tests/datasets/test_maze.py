import numpy as np
import pytest
from scipy import sparse

from keras_powersfa.datasets.maze import generate_maze


@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_maze_is_a_tree_of_reversible_unit_steps(size):
    cells, successors = generate_maze(size, seed=size)
    assert len(np.unique(cells, axis=0)) == len(cells) == 2 * size**2 - 1
    adjacency = np.eye(len(cells))[successors].sum(axis=1) * (1 - np.eye(len(cells)))
    np.testing.assert_array_equal(adjacency, np.abs(cells - cells[:, None]).sum(axis=2) == 1)
    assert sparse.csgraph.connected_components(adjacency)[0] == 1
    assert adjacency.sum() == 2 * (len(cells) - 1)


def test_the_seed_determines_the_walls():
    np.testing.assert_array_equal(generate_maze(5, 1)[0], generate_maze(5, 1)[0])
    assert not np.array_equal(generate_maze(5, 1)[0], generate_maze(5, 2)[0])
