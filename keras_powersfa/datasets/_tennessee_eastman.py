"""Runs of the simulated Tennessee Eastman plant, by Russell, Chiang and Braatz."""

import os
from collections.abc import Iterable

import numpy as np

from keras_powersfa.datasets._download import download_files, validate_indices

URL = (
    "https://raw.githubusercontent.com/camaramm/tennessee-eastman-profBraatz/"
    "0643318858ce7c87292bd59820b459e12a13d009"
)
_FAULT_COUNT, _FIRST_FAULTY_ROW = 21, 160
_COLUMNS = [f"XMEAS{n}" for n in range(1, 42)] + [f"XMV{n}" for n in range(1, 12)]
_ANALYSER_COLUMNS = range(22, 41)


def load_tennessee_eastman(
    directory: str | os.PathLike[str] | None = None,
    *,
    faults: Iterable[int] | None = None,
    url: str | None = None,
) -> dict[str, np.ndarray]:
    """Loads a simulated chemical plant: two normal runs and one per fault, a row per 3 minutes.

    The files (18 MB) are downloaded once from a fixed commit of a copy on GitHub, and verified by
    their SHA-256 checksums. That address has not been tried: the loader is tested against a local
    server.

    The data is by Russell, Chiang and Braatz, under the University of Illinois licence. Cite their
    "Data-driven Techniques for Fault Detection and Diagnosis in Chemical Processes", 2000, and
    Downs and Vogel, "A plant-wide industrial process control problem", 1993.

    Args:
        directory: Where the files are stored; by default `keras-powersfa/tennessee_eastman` in the
            user's cache directory. If it contains them all, no network is needed.
        faults: The faults to load beside the normal runs, from 1 to 21; by default all. `[0]`
            loads none.
        url: The base URL of a mirror.

    Returns:
        A dict of arrays. `sensors`, of shape (rows, 52), has the variables named in `columns`.
        `is_continuous` marks the 33 of them that are not analyser readings, which are held for
        several rows. `run` is each row's run: pass it as `groups`. `"d00"` (500 rows) and
        `"d00_te"` (960) are normal; in `"d01_te"` to `"d21_te"` (960), the fault starts at row
        160. `fault` is the number of the fault that is active in each row, or 0.

    Raises:
        OSError: If a download fails. The message gives the file's URL and where to save it.

    Example:
        >>> load_tennessee_eastman(faults=[1])["sensors"].shape  # doctest: +SKIP
        (2420, 52)
    """
    numbers = validate_indices("faults", faults, _FAULT_COUNT + 1)
    fault_by_run = {"d00": 0, "d00_te": 0} | {f"d{number:02}_te": number for number in numbers}
    filenames = [f"{run}.dat" for run in fault_by_run]
    directory = download_files("tennessee_eastman", filenames, url or URL, directory)

    runs = [np.loadtxt(directory / filename) for filename in filenames]
    runs[0] = runs[0].T  # Only this file has time as its second axis.
    lengths = [len(run) for run in runs]
    is_faulty = np.concatenate([np.arange(length) >= _FIRST_FAULTY_ROW for length in lengths])
    return {
        "sensors": np.concatenate(runs),
        "run": np.repeat(list(fault_by_run), lengths),
        "fault": np.repeat(list(fault_by_run.values()), lengths) * is_faulty,
        "columns": np.array(_COLUMNS),
        "is_continuous": ~np.isin(np.arange(len(_COLUMNS)), _ANALYSER_COLUMNS),
    }
