"""Stores an experiment's seeded trials and figures, so that an interrupted run can resume."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_powersfa.paper.harness.report import Runs

PathLike = str | os.PathLike[str]
RESULTS_FILENAME = "results.json"
# Increment when a code change alters the results for equal settings, to invalidate stored trials.
_REVISION = 4
_MODULES = {"keras-powersfa": "keras_powersfa", "scikit-learn": "sklearn"}


class Experiment:
    """One run of an experiment, stored in an output directory.

    The directory contains `results.json`, the figures, and the trials' arrays under `arrays/`.
    Each trial is written as soon as it ends, so a second run with the same fingerprint (name,
    settings, backend and versions) recomputes none of them. The results and figures of a run with
    another fingerprint are archived in `earlier/<fingerprint>/`, and restored if it is run again.

    Args:
        name: The experiment's name on the command line.
        output_directory: Where to write. It is created if it does not exist.
        settings: A dataclass or mapping of everything that the results depend on.

    Raises:
        FileExistsError: If the directory contains a `results.json` that no experiment wrote.
    """

    def __init__(self, name: str, output_directory: PathLike, settings: Any) -> None:
        identity = {
            "experiment": name,
            "revision": _REVISION,
            "settings": _convert_to_json_types(settings),
            "backend": keras.backend.backend(),
            "versions": _get_versions(),
        }
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        self.name, self._fingerprint = name, digest.hexdigest()[:12]
        self.output_directory = Path(output_directory).expanduser()
        self._archive_directory = self.output_directory / "earlier"
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self._archive_other_run()
        if not (self.output_directory / RESULTS_FILENAME).exists():
            _move_run(self._archive_directory / self._fingerprint, self.output_directory)
        self._record = _read_record(self.output_directory) or {
            **identity,
            "fingerprint": self._fingerprint,
            "complete": False,
            "summary": {},
            "figures": [],
            "trials": {},
        }
        self._write_record()

    def run_trial(
        self, key: str, compute: Callable[[], Mapping[str, Any]], *, seed: int = 0
    ) -> dict[str, Any]:
        """Runs one trial, or loads its stored result from an earlier run.

        Args:
            key: The trial's name, unique within the experiment.
            compute: Returns the trial's result as a mapping. NumPy arrays are stored in an `.npz`
                file, and other values in `results.json`, where NaN and infinity become null.
            seed: Seeds Python, NumPy and Keras first, so that the result does not depend on
                which trials ran before.

        Returns:
            The result of `compute` in its stored form, plus `seed`, `seconds` (wall time) and
            `cpu_seconds`.
        """
        trials = self._record["trials"]
        stem = hashlib.sha256(key.encode()).hexdigest()[:12]
        arrays_path = self.output_directory / "arrays" / self._fingerprint / f"{stem}.npz"
        arrays: Any = _read_arrays(arrays_path, trials[key]["arrays"]) if key in trials else None
        if arrays is not None:
            self._print_progress(f"{key}: loaded from an earlier run")
        else:
            self._print_progress(f"{key} ...")
            keras.utils.set_random_seed(seed)
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            result = compute()
            wall, cpu = time.perf_counter() - wall_start, time.process_time() - cpu_start
            durations = {"seconds": round(wall, 1), "cpu_seconds": round(cpu, 1)}
            arrays = {k: v for k, v in result.items() if isinstance(v, np.ndarray)}
            if arrays:
                arrays_path.parent.mkdir(parents=True, exist_ok=True)
                np.savez_compressed(arrays_path, allow_pickle=False, **arrays)
            values = _convert_to_json_types({k: v for k, v in result.items() if k not in arrays})
            trials[key] = {**values, "seed": seed, **durations, "arrays": list(arrays)}
            self._write_record()
        return {name: value for name, value in trials[key].items() if name != "arrays"} | arrays

    def run_seeds(self, key: str, compute: Callable[[int], Mapping[str, Any]], count: int) -> Runs:
        """Runs the trial `compute(seed)` for each seed below `count`."""
        return [
            self.run_trial(f"{key}, seed {seed}", partial(compute, seed), seed=seed)
            for seed in range(count)
        ]

    def save_figure(self, name: str, figure: Figure, *, dpi: int = 120) -> None:
        """Writes `figure` to `<name>.png` in the output directory."""
        filename = f"{name}.png"
        if filename not in self._record["figures"]:
            self._record["figures"].append(filename)
        self._write_record()
        figure.savefig(self.output_directory / filename, dpi=dpi)

    def save_summary(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Marks the run as complete, stores `summary`, and returns the `results.json` record."""
        for key in ("seconds", "cpu_seconds"):
            self._record[key] = round(sum(t[key] for t in self._record["trials"].values()), 1)
        self._record.update(complete=True, summary=_convert_to_json_types(summary))
        self._write_record()
        filenames = ", ".join([*self._record["figures"], RESULTS_FILENAME])
        self._print_progress(f"wrote {filenames} to {self.output_directory}")
        return self._record

    def _write_record(self) -> None:
        # Another process may have written to the directory since the last call.
        self._archive_other_run()
        temporary_path = self.output_directory / f".{RESULTS_FILENAME}.{os.getpid()}"
        temporary_path.write_text(json.dumps(self._record, indent=1, allow_nan=False), "utf-8")
        temporary_path.replace(self.output_directory / RESULTS_FILENAME)

    def _archive_other_run(self) -> None:
        """Archives the run in the output directory if its fingerprint differs from this run's."""
        record = _read_record(self.output_directory)
        if record and record["fingerprint"] != self._fingerprint:
            directory = self._archive_directory / record["fingerprint"]
            _move_run(self.output_directory, directory)
            self._print_progress(f"moved results of other settings or versions to {directory}")

    def _print_progress(self, message: str) -> None:
        print(f"[{self.name}] {message}", flush=True)


def _read_arrays(arrays_path: Path, names: list[str]) -> dict[str, np.ndarray] | None:
    """Returns the arrays `names` from an `.npz` file, or None if it is missing or corrupt."""
    if not names:
        return {}
    try:
        with arrays_path.open("rb") as file:
            stored = np.load(file)
            return {name: stored[name] for name in names}
    except Exception:  # zipfile, zlib and NumPy raise many exception types on corrupt data.
        return None


def _get_versions() -> dict[str, str]:
    # Prefer `__version__`: metadata lookup fails for an uninstalled checkout or tensorflow-cpu.
    packages = (*_MODULES, "keras", "numpy", "scipy", keras.backend.backend())
    versions = {name: str(__import__(_MODULES.get(name, name)).__version__) for name in packages}
    return {"python": platform.python_version(), "mdp": metadata.version("mdp"), **versions}


def _convert_to_json_types(value: Any) -> Any:
    """Converts dataclasses, NumPy values and tuples to JSON types, and NaN or infinity to None."""

    def convert_object(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else asdict(item)

    return json.loads(json.dumps(value, default=convert_object), parse_constant=lambda _: None)


def _read_record(directory: Path) -> dict[str, Any] | None:
    """Returns the contents of `results.json` in `directory`, or None if there is no such file."""
    path = directory / RESULTS_FILENAME
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    if not (isinstance(record, dict) and {"fingerprint", "figures", "trials"} <= record.keys()):
        raise FileExistsError(
            f"{path} is corrupt or was written by another program, and was not overwritten. "
            "Move it, or choose another output directory with --out."
        )
    return record


def _move_run(source_directory: Path, target_directory: Path) -> None:
    record = _read_record(source_directory)
    if record is None:
        return
    target_directory.mkdir(parents=True, exist_ok=True)
    # Move `results.json` last, so that the next call completes an interrupted move.
    for filename in (*record["figures"], RESULTS_FILENAME):
        if (source_directory / filename).exists():
            (source_directory / filename).replace(target_directory / filename)
