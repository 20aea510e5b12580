"""Loads the alanine dipeptide data for the tests and the benchmarks."""

import numpy as np


def load_alanine(data_directory):
    """Return two lists of ten runs: the 45 heavy-atom distances, and the dihedral angle psi."""
    data = np.load(f"{data_directory}/alanine_dipeptide.npz")
    positions = data["xyz_milliangstrom"].astype("float32") / 1000
    first_atoms, second_atoms = np.triu_indices(10, 1)
    distances = np.linalg.norm(positions[:, first_atoms] - positions[:, second_atoms], axis=2)
    run_starts = np.flatnonzero(np.diff(data["trajectory"])) + 1
    return np.split(distances, run_starts), np.split(data["psi"], run_starts)
