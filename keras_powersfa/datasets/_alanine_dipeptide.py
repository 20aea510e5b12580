"""Molecular dynamics of alanine dipeptide, simulated by the MSMBuilder authors."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keras_powersfa.datasets._download import download_files, validate_indices

URL = (
    "https://raw.githubusercontent.com/msmbuilder/msmb_data/"
    "612f171dcef9b322f11dfa6895a80fbd92f23020/msmb_data/alanine_dipeptide"
)
_TOPOLOGY_FILENAME = "ala2.pdb"
_TRAJECTORY_COUNT = 10
_DCD_HEADER_BYTES = 276


def load_alanine_dipeptide(
    directory: str | os.PathLike[str] | None = None,
    *,
    trajectories: Iterable[int] | None = None,
    url: str | None = None,
) -> dict[str, np.ndarray]:
    """Loads ten simulated runs of alanine dipeptide: 10 ns each, one frame per picosecond.

    The files (29 MB) are downloaded once from a fixed commit of `msmbuilder/msmb_data` on GitHub,
    and verified by their SHA-256 checksums. That address has not been tried: the loader is tested
    against a local server. It needs MDTraj, which the `notebooks` extra installs.

    The data is by the MSMBuilder authors (Stanford University), under the CC BY licence. Cite
    doi:10.6084/m9.figshare.1026131.

    Args:
        directory: Where the files are stored; by default `keras-powersfa/alanine_dipeptide` in the
            user's cache directory. If it contains them all, no network is needed.
        trajectories: The runs to load, from 0 to 9; by default all.
        url: The base URL of a mirror.

    Returns:
        A dict of arrays. `xyz_milliangstrom`, int16 of shape (frames, 10, 3), has the positions of
        the heavy atoms in `atom_names`, centred in each frame. `phi` and `psi` are the backbone's
        dihedral angles in radians. `trajectory` is each frame's run, ascending: pass it as
        `groups`.

    Raises:
        ImportError: If MDTraj is not installed.
        OSError: If a download fails. The message gives the file's URL and where to save it.

    Example:
        >>> load_alanine_dipeptide()["xyz_milliangstrom"].shape  # doctest: +SKIP
        (99999, 10, 3)
    """
    indices = validate_indices("trajectories", trajectories, _TRAJECTORY_COUNT)
    try:
        import mdtraj
    except ImportError as error:
        raise ImportError(
            "`load_alanine_dipeptide` reads its files with MDTraj, which the `notebooks` extra "
            "includes. Run `pip install mdtraj`."
        ) from error
    filenames = [_TOPOLOGY_FILENAME, *(f"trajectory-{index}.dcd" for index in indices)]
    directory = download_files("alanine_dipeptide", filenames, url or URL, directory)

    topology = mdtraj.load_pdb(str(directory / _TOPOLOGY_FILENAME), standard_names=False).topology
    runs = [_read_positions(directory / filename, topology.n_atoms) for filename in filenames[1:]]
    positions = np.concatenate(runs)
    frames = mdtraj.Trajectory(positions / 10, topology)
    heavy_atoms = [atom for atom in topology.atoms if atom.element.symbol != "H"]
    heavy_positions = positions[:, [atom.index for atom in heavy_atoms]].astype(np.float64)
    centered = heavy_positions - heavy_positions.mean(axis=1, keepdims=True)
    return {
        "xyz_milliangstrom": np.round(1000 * centered).astype(np.int16),
        "phi": mdtraj.compute_phi(frames)[1][:, 0],
        "psi": mdtraj.compute_psi(frames)[1][:, 0],
        "trajectory": np.repeat(indices, [len(run) for run in runs]).astype(np.uint8),
        "atom_names": np.array([f"{atom.residue.name}:{atom.name}" for atom in heavy_atoms]),
    }


def _read_positions(path: Path, atom_count: int) -> NDArray[np.float32]:
    """Returns (frames, atoms, 3) in ångströms. MDTraj's DCD reader fails on a non-ASCII path.

    In the pinned files, a frame is one record per axis, with its length before and after it.
    """
    records = np.fromfile(path, "<f4", offset=_DCD_HEADER_BYTES).reshape(-1, 3, atom_count + 2)
    return records[:, :, 1:-1].transpose(0, 2, 1)
