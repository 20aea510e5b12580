"""Downloads, verifies and caches the files of a data set.

pooch is imported on use: in a notebook without ipywidgets its import warns, which would otherwise
affect every module of `datasets`.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from keras_powersfa._data.validation import validate_integer


def read_checksums(name: str) -> dict[str, str]:
    """Returns the SHA-256 checksum per filename from `checksums/<name>.sha256`."""
    text = (Path(__file__).parent / "checksums" / f"{name}.sha256").read_text("utf-8")
    return {filename: checksum for checksum, filename in map(str.split, text.splitlines())}


def resolve_directory(directory: str | os.PathLike[str] | None, cache_name: str = "") -> Path:
    """Returns `directory` with `~` expanded, or by default `cache_name` in the package's cache."""
    import pooch

    if directory is None:
        return Path(pooch.os_cache("keras-powersfa"), cache_name)
    return Path(directory).expanduser()


def validate_indices(name: str, indices: Iterable[int] | None, count: int) -> list[int]:
    """Returns the distinct `indices` in ascending order; by default all from 0 to `count` − 1."""
    if indices is None:
        return list(range(count))
    values = list(indices) if isinstance(indices, Iterable) else []
    if not values:
        raise ValueError(f"`{name}` must be a nonempty list of integers. Received: {indices!r}")
    return sorted({validate_integer(f"{name}[{i}]", v, 0, count - 1) for i, v in enumerate(values)})


def download_files(
    name: str,
    filenames: Sequence[str],
    base_url: str,
    directory: str | os.PathLike[str] | None,
    advice: str = "",
) -> Path:
    """Downloads each file that is missing or has a wrong checksum, and returns the directory.

    Args:
        name: The name of the data set, for `read_checksums` and `resolve_directory`.
        filenames: The files to download.
        base_url: The URL of the directory that contains the files.
        directory: The target directory.
        advice: Appended to the error message.
    """
    import pooch

    directory, checksums = resolve_directory(directory, name), read_checksums(name)
    for filename in filenames:
        file_url = f"{base_url.rstrip('/')}/{filename}"
        try:
            pooch.retrieve(file_url, checksums[filename], filename, directory, progressbar=True)
        except (OSError, ValueError) as error:
            missing = [n for n in filenames if n != filename and not (directory / n).exists()]
            if missing:
                advice += f"\nAlso missing, from the same base URL: {', '.join(missing)}"
            raise OSError(
                f"Could not download an intact {file_url}; no partial file was kept. Try again, or "
                f"download it manually and save it as {directory.absolute() / filename}{advice}\n"
                f"Cause: {error}"
            ) from error
    return directory
