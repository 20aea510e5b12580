"""A grid maze for reinforcement learning, whose exact slow features are known."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from keras_powersfa._data.validation import validate_integer

_MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


def generate_maze(
    size: int = 15, seed: int | np.random.Generator = 0
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Generates a random maze with exactly one path between any two cells.

    Args:
        size: The number of junctions per side. The maze has 2 · size² − 1 free cells.
        seed: The seed of the walls, or a random generator.

    Returns:
        The (x, y) of each cell, whole numbers from 0 to 2 · size − 2, and an array of shape
        (cells, 4) with the index of each cell's successor under each of four actions. An action
        that leads into a wall leaves the cell unchanged.

    Example:
        >>> cells, successors = generate_maze(5)
        >>> cells.shape, successors.shape
        ((49, 2), (49, 4))
    """
    size = validate_integer("size", size, 2)
    rng = np.random.default_rng(seed)
    # The passages are a minimum spanning tree of the lattice of junctions, under random costs.
    path = sparse.eye_array(size, k=1)
    costs = sparse.kronsum(path, path).toarray() * rng.uniform(1, 2, (size**2, size**2))
    tree = sparse.csgraph.minimum_spanning_tree(sparse.coo_array(costs)).tocoo()
    junctions = 2 * np.indices((size, size)).reshape(2, -1).T
    cells = np.vstack([junctions, (junctions[tree.row] + junctions[tree.col]) // 2])
    indices = {tuple(cell): index for index, cell in enumerate(cells)}
    successors = [
        [indices.get(tuple(cell + move), index) for move in _MOVES]
        for index, cell in enumerate(cells)
    ]
    return cells.astype(float), np.array(successors)
