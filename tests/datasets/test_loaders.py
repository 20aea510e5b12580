"""Tests the notebooks' loaders against a local server, with original and generated files."""

import csv
import hashlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_powersfa.datasets import (
    _alanine_dipeptide,
    _download,
    _phone_sensors,
    _tennessee_eastman,
    load_alanine_dipeptide,
    load_phone_sensors,
    load_tennessee_eastman,
)
from keras_powersfa.datasets._download import read_checksums

# Read before the fixtures replace them.
PUBLIC_URLS = {
    "alanine_dipeptide": _alanine_dipeptide.URL,
    "phone_sensors": _phone_sensors.URL,
    "tennessee_eastman": _tennessee_eastman.URL,
}
NON_ASCII_NAME = "Jörg 数据"
GENERATED_FILES = {
    "labels.txt": "1 1 5 2 3\n2 7 1 1 1\n2 7 4 2 2\n",
    "acc_exp01_user01.txt": "0.9996 0 -0.0014\n" * 4,
    "gyro_exp01_user01.txt": "1 2 3\n" * 4,
    "acc_exp02_user07.txt": "0 0 1\n" * 3,
    "gyro_exp02_user07.txt": "0 0 -10\n" * 3,
}


@pytest.fixture
def phone_server(tmp_path, start_server, monkeypatch):
    """Serves `GENERATED_FILES`, whose checksums replace those of the phone recordings."""
    (directory := tmp_path / "source").mkdir()
    checksums = {}
    for filename, text in GENERATED_FILES.items():
        (directory / filename).write_bytes(text.encode())
        checksums[filename] = hashlib.sha256(text.encode()).hexdigest()
    for module in (_download, _phone_sensors):
        monkeypatch.setattr(module, "read_checksums", lambda name: checksums)
    return start_server(directory, _phone_sensors)


def test_urls_and_checksums_are_those_of_the_pinned_files(data_dir):
    rows = []
    for name in ("originals", "tennessee_eastman"):
        with open(data_dir / name / "checksums.tsv", encoding="utf-8") as file:
            rows += csv.DictReader(file, delimiter="\t")
    url_template = "https://raw.githubusercontent.com/{repository}/{commit}/{path}"
    assert {
        f"{url}/{filename}": checksum
        for name, url in PUBLIC_URLS.items()
        for filename, checksum in read_checksums(name).items()
    } == {url_template.format(**row): row["sha256"] for row in rows}


@pytest.mark.parametrize(
    ("module", "load", "parameter", "group_name", "filename"),
    [
        (
            _alanine_dipeptide,
            load_alanine_dipeptide,
            "trajectories",
            "trajectory",
            "alanine_dipeptide.npz",
        ),
        (_phone_sensors, load_phone_sensors, "recordings", "recording", "phones.npz"),
    ],
    ids=["alanine", "phones"],
)
def test_original_files_give_the_reference_arrays(
    data_dir, start_server, tmp_path, module, load, parameter, group_name, filename
):
    start_server(data_dir / "originals", module)
    reference = dict(np.load(data_dir / filename))

    arrays = load(tmp_path / NON_ASCII_NAME, **{parameter: [0]})

    assert arrays.keys() == reference.keys()
    for name, array in arrays.items():
        expected = reference[name]
        if name != "atom_names":
            expected = expected[reference[group_name] == 0]
        if name in ("phi", "psi"):
            assert_allclose(array, expected, atol=1e-5, strict=True)
        else:
            assert_array_equal(array, expected, strict=True)


def test_the_plant_runs_equal_their_files(data_dir, start_server, tmp_path):
    source = data_dir / "tennessee_eastman"
    start_server(source, _tennessee_eastman)
    arrays = load_tennessee_eastman(tmp_path / NON_ASCII_NAME, faults=[4, 1])
    files = [np.loadtxt(source / f"d0{number}_te.dat") for number in (0, 1, 4)]
    assert_array_equal(arrays["sensors"], np.vstack([np.loadtxt(source / "d00.dat").T, *files]))
    runs = np.repeat(["d00", "d00_te", "d01_te", "d04_te"], [500, 960, 960, 960])
    assert_array_equal(arrays["run"], runs)
    assert_array_equal(arrays["fault"], np.repeat([0, 1, 0, 4], [1620, 800, 160, 800]))
    assert arrays["columns"][[0, 40, 41, 51]].tolist() == ["XMEAS1", "XMEAS41", "XMV1", "XMV11"]
    assert_array_equal(np.flatnonzero(arrays["is_continuous"]), np.r_[:22, 41:52])


def test_recordings_are_concatenated_and_labelled(phone_server):
    arrays = load_phone_sensors()
    expected_rows = [[1000, 0, -1, 1000, 2000, 3000]] * 4 + [[0, 0, 1000, 0, 0, -10000]] * 3
    assert arrays["sensors_milli"].tolist() == expected_rows
    assert arrays["activity"].tolist() == [0, 5, 5, 0, 1, 4, 0]
    assert arrays["person"].tolist() == [1] * 4 + [7] * 3
    assert arrays["recording"].tolist() == [0] * 4 + [1] * 3


def test_only_the_selected_recordings_are_downloaded_from_a_mirror(
    phone_server, tmp_path, monkeypatch
):
    mirror_url = _phone_sensors.URL
    monkeypatch.setattr(_phone_sensors, "URL", "unset://")
    arrays = load_phone_sensors(tmp_path / "data", recordings=np.array([1]), url=mirror_url)
    assert arrays["recording"].tolist() == [1] * 3
    assert not list((tmp_path / "data").glob("*exp01*"))


def test_the_offline_error_names_the_file_and_its_target_path(phone_server, cache_directory):
    phone_server.shutdown()
    phone_server.server_close()
    filenames = list(GENERATED_FILES)
    for index, filename in enumerate(filenames):
        path = cache_directory / "phone_sensors" / filename
        with pytest.raises(OSError, match="Could not download") as caught:
            load_phone_sensors()
        for expected in (_phone_sensors.URL + filename, str(path), *filenames[index:]):
            assert expected in str(caught.value)
        path.write_bytes(GENERATED_FILES[filename].encode())
    assert len(load_phone_sensors()["activity"]) == 7


def test_a_modified_file_is_rejected(phone_server, tmp_path, cache_directory):
    (tmp_path / "source" / "labels.txt").write_text("1 1 6 2 3\n")
    with pytest.raises(OSError, match=r"(?s)labels\.txt.*SHA256"):
        load_phone_sensors()
    assert not any((cache_directory / "phone_sensors").iterdir())


@pytest.mark.parametrize("indices", [[], [29], [-1], [0.5], 3, "0"], ids=repr)
def test_invalid_indices_raise_before_any_download(indices, cache_directory):
    with pytest.raises(ValueError, match="recordings"):
        load_phone_sensors(recordings=indices)
    with pytest.raises(ValueError, match="trajectories"):
        load_alanine_dipeptide(trajectories=indices)
    with pytest.raises(ValueError, match="faults"):
        load_tennessee_eastman(faults=indices)
    assert not cache_directory.exists()


def test_a_missing_mdtraj_raises_before_any_download(monkeypatch, cache_directory):
    monkeypatch.setitem(sys.modules, "mdtraj", None)
    with pytest.raises(ImportError, match="pip install mdtraj"):
        load_alanine_dipeptide()
    assert not cache_directory.exists()
