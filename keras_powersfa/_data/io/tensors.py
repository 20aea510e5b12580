"""Converts tensors of any backend and device to NumPy."""

from typing import Any

from scipy import sparse


def convert_to_numpy(values: Any) -> Any:
    """Convert a torch tensor, or each in a list, to a NumPy or SciPy array.

    Other values are returned unchanged: the tensors of other backends support `np.asarray`.
    """
    # `np.asarray` fails for a torch tensor that is on a GPU or requires a gradient.
    if hasattr(type(values), "detach"):
        values = values.detach().cpu()
        if "sparse" in str(values.layout):
            values = values.to_sparse_coo().coalesce()
            data, indices = convert_to_numpy([values.values(), values.indices()])
            return sparse.coo_array((data, tuple(indices)), values.shape)
        return (values.float() if "bfloat16" in str(values.dtype) else values).numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return [*map(convert_to_numpy, values)]
    return values
