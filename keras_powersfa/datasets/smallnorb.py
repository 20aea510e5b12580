"""The smallNORB photographs of toys, by Fu Jie Huang and Yann LeCun (New York University).

The data set is provided for research purposes and cannot be sold. Publications should cite
Y. LeCun, F. J. Huang and L. Bottou, "Learning Methods for Generic Object Recognition with
Invariance to Pose and Lighting", CVPR 2004.
"""

import gzip
import hashlib
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from keras_powersfa._data.caller_warnings import warn
from keras_powersfa._data.validation import validate_choice, validate_integer
from keras_powersfa.datasets._download import download_files, read_checksums, resolve_directory
from keras_powersfa.datasets.views import Views

URL = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
CATEGORIES = ("animal", "human", "plane", "truck", "car")

_TRAINING = "smallnorb-5x46789x9x18x6x2x96x96-training"
_TESTING = "smallnorb-5x01235x9x18x6x2x96x96-testing"
_TESTING_INSTANCES = (0, 1, 2, 3, 5)
# Per kind of file: the header's magic number, the dtype that it encodes, and the shape of a row.
_FORMATS: dict[str, tuple[int, str, tuple[int, ...]]] = {
    "cat": (0x1E3D4C54, "<i4", ()),
    "info": (0x1E3D4C54, "<i4", (4,)),
    "dat": (0x1E3D4C55, "u1", (2, 96, 96)),
}
_BYTES_PER_READ = 2**23


def load_smallnorb(
    folder: str | os.PathLike[str] | None = None, *, category: str = "plane", instance: int = 0
) -> Views:
    """Loads the 972 photographs that the left camera took of one toy.

    Args:
        folder: The directory with the official `-dat`, `-cat` and `-info` files, gzipped or not.
            By default `download_smallnorb` downloads and caches them.
        category: One of `CATEGORIES`.
        instance: Which of the category's ten toys, from 0 to 9. Toys 0, 1, 2, 3 and 5 are in the
            testing files, and the others in the training files.

    Returns:
        96×96 uint8 images at 9 elevations, 18 azimuths and 6 lightings, sorted in that order.

    Raises:
        OSError: If a file is missing, or the download fails.
        ValueError: If a file is truncated or of the wrong kind, or there is no such toy.

    Warns:
        UserWarning: If a file is well-formed, but its checksum is not the official one.

    Example:
        >>> load_smallnorb(category="car").images.shape  # doctest: +SKIP
        (972, 96, 96)
    """
    validate_choice("category", category, CATEGORIES)
    prefix = _get_filename_prefix(instance)
    source = download_smallnorb(instance=instance) if folder is None else folder
    directory = resolve_directory(source)
    paths = {kind: _find_file(directory, f"{prefix}-{kind}.mat") for kind in _FORMATS}
    categories = _read_matrix_file(paths["cat"], "cat")
    info = _read_matrix_file(paths["info"], "info", np.ones(len(categories), dtype=bool))
    row_mask = (categories == CATEGORIES.index(category)) & (info[:, 0] == instance)
    if not row_mask.any():
        raise ValueError(
            f"{paths['info']} lists no {category} number {instance}, so its content does not "
            "match its filename. Download it again."
        )
    _, elevation, azimuth, lighting = info[row_mask].T
    images = _read_matrix_file(paths["dat"], "dat", row_mask)[:, 0]
    return Views(images, 10 * azimuth, 30 + 5 * elevation, lighting).sorted()


def download_smallnorb(
    folder: str | os.PathLike[str] | None = None, *, instance: int = 0, url: str | None = None
) -> Path:
    """Downloads the three official files (131 MB) that contain a toy, unless they already exist.

    A downloaded file is kept only if its SHA-256 checksum matches.

    Args:
        folder: The target directory; by default `keras-powersfa` in the user's cache directory.
        instance: The toy's number, which selects the training or the testing files.
        url: The base URL of a mirror, instead of `URL`.

    Returns:
        The directory, with `~` expanded, for `load_smallnorb`.

    Raises:
        OSError: If the server cannot be reached, or sends a truncated or wrong file.

    Example:
        >>> directory = download_smallnorb("norb")  # doctest: +SKIP
    """
    filenames = [f"{_get_filename_prefix(instance)}-{kind}.mat.gz" for kind in _FORMATS]
    advice = (
        "\nTo use files in another directory, pass it to `load_smallnorb`, or as --data on "
        "the command line. `reproduce turntable` needs no download."
    )
    return download_files("smallnorb", filenames, url or URL, resolve_directory(folder), advice)


def _get_filename_prefix(instance: int) -> str:
    is_testing = validate_integer("instance", instance, 0, 9) in _TESTING_INSTANCES
    return _TESTING if is_testing else _TRAINING


def _find_file(directory: Path, name: str) -> Path:
    for path in (directory / name, directory / f"{name}.gz"):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"Found neither {name} nor {name}.gz in {directory}. The official files are at {URL}"
    )


def _read_matrix_file(path: Path, kind: str, row_mask: np.ndarray | None = None) -> np.ndarray:
    """Verifies a NORB matrix file, and returns the rows in `row_mask` (by default all)."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            rows, checksum = _parse_matrix_file(file, kind, row_mask)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is not an intact smallNORB {kind} file: {error}. Download it again from {URL}"
        ) from error
    if checksum != read_checksums("smallnorb")[path.name.removesuffix(".gz")]:
        warn(
            f"{path} is well-formed, but its checksum is not that of the official file. Unless "
            f"you changed it on purpose, download it again from {URL}"
        )
    return rows


def _parse_matrix_file(file: Any, kind: str, row_mask: np.ndarray | None) -> tuple[np.ndarray, str]:
    """Returns the rows in `row_mask`, and the SHA-256 checksum of the uncompressed file."""
    magic_number, dtype, row_shape = _FORMATS[kind]
    digest = hashlib.sha256()

    def read_bytes(size: int) -> bytes:
        data = file.read(size)
        if len(data) < size:
            raise ValueError("it is truncated")
        digest.update(data)
        return data

    # The header contains the magic number, the number of axes, and at least three axis sizes.
    n_axes = 1 + len(row_shape)
    n_sizes = max(3, n_axes)
    if struct.unpack("<2i", read_bytes(8)) != (magic_number, n_axes):
        raise ValueError("it starts with the header of another kind of file")
    n_rows, *shape = struct.unpack(f"<{n_sizes}i", read_bytes(4 * n_sizes))[:n_axes]
    if n_rows < 1 or tuple(shape) != row_shape:
        raise ValueError(f"it has the shape {(n_rows, *shape)}, not rows of shape {row_shape}")
    if row_mask is not None and n_rows != len(row_mask):
        raise ValueError(f"it has {n_rows} rows, but the cat file has {len(row_mask)}")

    row_bytes = math.prod(row_shape) * np.dtype(dtype).itemsize
    rows_per_read = _BYTES_PER_READ // row_bytes
    chunks = []
    for start in range(0, n_rows, rows_per_read):
        row_count = min(rows_per_read, n_rows - start)
        rows = np.frombuffer(read_bytes(row_count * row_bytes), dtype).reshape(-1, *row_shape)
        chunks.append(rows if row_mask is None else rows[row_mask[start : start + row_count]])
    if file.read(1):
        raise ValueError("it is longer than its header specifies")
    return np.concatenate(chunks), digest.hexdigest()
