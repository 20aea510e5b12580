"""Recordings of a phone's motion sensors, by Reyes-Ortiz, Oneto, Samà, Parra and Anguita."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from keras_powersfa.datasets._download import download_files, read_checksums, validate_indices

URL = (
    "https://raw.githubusercontent.com/anas337/"
    "Human-Activity-Recognition-Using-Smartphones.github.io/"
    "df9773951f723fa944ac05e92eefb0a03b0c45f1/Data/Original-Data/HAPT-Dataset/Raw-Data"
)
_SENSORS = ("acc", "gyro")


def load_phone_sensors(
    directory: str | os.PathLike[str] | None = None,
    *,
    recordings: Iterable[int] | None = None,
    url: str | None = None,
) -> dict[str, np.ndarray]:
    """Loads 29 recordings, at 50 Hz, of a phone at the waist of 14 people.

    They are the first of the UCI set "Smartphone-Based Recognition of Human Activities and Postural
    Transitions". The files (59 MB) are downloaded once from a fixed commit of a copy on GitHub,
    and verified by their SHA-256 checksums. That address has not been tried: the loader is tested
    against a local server.

    The data was recorded and labelled by Jorge-L. Reyes-Ortiz, Luca Oneto, Albert Samà, Xavier
    Parra and Davide Anguita. It is provided as is, and **commercial use is prohibited**. Cite their
    "Transition-Aware Human Activity Recognition Using Smartphones", Neurocomputing, 2015.

    Args:
        directory: Where the files are stored; by default `keras-powersfa/phone_sensors` in the
            user's cache directory. If it contains them all, no network is needed.
        recordings: The recordings to load, from 0 to 28; by default all.
        url: The base URL of a mirror.

    Returns:
        A dict of arrays. `sensors_milli`, int16 of shape (rows, 6), has the acceleration in
        0.001 g and the angular velocity in 0.001 rad/s. `activity` is 1 for walking, 2 upstairs,
        3 downstairs, 4 sitting, 5 standing, 6 lying, 7 to 12 for transitions, and 0 if unlabelled.
        `person` is from 1 to 14. `recording` is each row's recording, ascending: pass it as
        `groups`.

    Raises:
        OSError: If a download fails. The message gives the file's URL and where to save it.

    Example:
        >>> load_phone_sensors()["sensors_milli"].shape  # doctest: +SKIP
        (496029, 6)
    """
    checksums = read_checksums("phone_sensors")
    # One per recording, such as "exp03_user02.txt".
    suffixes = sorted(name.removeprefix("acc_") for name in checksums if name.startswith("acc_"))
    indices = validate_indices("recordings", recordings, len(suffixes))
    filenames = [f"{sensor}_{suffixes[index]}" for index in indices for sensor in _SENSORS]
    directory = download_files("phone_sensors", ["labels.txt", *filenames], url or URL, directory)

    labels = np.loadtxt(directory / "labels.txt", dtype=int)
    parts = [_read_recording(directory, suffixes[index], index, labels) for index in indices]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _read_recording(
    directory: Path, suffix: str, index: int, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the arrays of recording `index`.

    The columns of `labels` are the recording, person, activity, first row and last row, all from 1.
    """
    sensors = np.hstack([np.loadtxt(directory / f"{sensor}_{suffix}") for sensor in _SENSORS])
    segments = labels[labels[:, 0] == index + 1]
    activities = np.zeros(len(sensors), np.uint8)
    for activity, first_row, last_row in segments[:, 2:]:
        activities[first_row - 1 : last_row] = activity
    return {
        "sensors_milli": np.round(1000 * sensors).astype(np.int16),
        "activity": activities,
        "person": np.full(len(sensors), segments[0, 1], np.uint8),
        "recording": np.full(len(sensors), index, np.uint8),
    }
