"""Large matrix products that skip the blocks below or above the diagonal."""

from itertools import pairwise

from keras import ops

from keras_powersfa._backend.ops import Tensor, matmul, native, transpose

# Products of narrower or more numerous blocks lose more efficiency than they save.
_MIN_BLOCK_WIDTH, _MAX_BLOCK_COUNT = 128, 4


def _split_columns(width: int) -> list[tuple[int, int]]:
    count = min(max(width // _MIN_BLOCK_WIDTH, 1), _MAX_BLOCK_COUNT)
    return list(pairwise(width * index // count for index in range(count + 1)))


def multiply_triangular(rows: Tensor, matrix: Tensor, *, is_lower: bool) -> Tensor:
    """Return `rows @ matrix` for a lower or upper triangular `matrix`."""
    if len(blocks := _split_columns(matrix.shape[0])) == 1:
        return matmul(rows, matrix)
    products = []
    for start, stop in blocks:
        nonzero = slice(start, None) if is_lower else slice(stop)
        products.append(matmul(rows[:, nonzero], matrix[nonzero, start:stop]))
    return native.concatenate(products, axis=1)


def compute_symmetrized_gram(a: Tensor, b: Tensor) -> Tensor:
    """Return the symmetric matrix that has the upper triangle of `aᵀ b`."""
    if len(blocks := _split_columns(a.shape[1])) == 1:
        square = matmul(transpose(a), b)
    else:
        rows = []
        for start, stop in blocks:
            upper = matmul(transpose(a[:, start:stop]), b[:, start:])
            rows.append(ops.pad(upper, [[0, 0], [start, 0]]))
        square = native.concatenate(rows, axis=0)
    return native.triu(square) + transpose(native.triu(square, 1))
