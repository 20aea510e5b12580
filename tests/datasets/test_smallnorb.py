"""Tests the smallNORB readers with generated files, the official labels, and a local server."""

import gzip
import hashlib
import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_powersfa.datasets import _download, smallnorb
from keras_powersfa.datasets.smallnorb import download_smallnorb, load_smallnorb
from keras_powersfa.datasets.views import Views, read_views

PREFIX = "smallnorb-5x01235x9x18x6x2x96x96-testing"
INFO = np.array([[0, 8, 34, 5], [0, 0, 0, 0], [1, 2, 2, 2], [0, 3, 18, 1]], dtype="<i4")
CATEGORIES = np.array([2, 4, 2, 2], dtype="<i4")
STEREO_IMAGES = np.random.default_rng(0).integers(256, size=(4, 2, 96, 96), dtype=np.uint8)


def encode_header(shape, dtype):
    magic = 0x1E3D4C55 if dtype == np.uint8 else 0x1E3D4C54
    sizes = [*shape, 1, 1][: max(3, len(shape))]
    return struct.pack(f"<{2 + len(sizes)}i", magic, len(shape), *sizes)


def encode_matrix(array):
    return encode_header(array.shape, array.dtype) + array.tobytes()


FILES = {
    "cat": encode_matrix(CATEGORIES),
    "info": encode_matrix(INFO),
    "dat": encode_matrix(STEREO_IMAGES),
}


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    """Gzipped files of four photographs, whose checksums replace the official ones."""
    directory = tmp_path / "source"
    directory.mkdir()
    checksums = _download.read_checksums("smallnorb")
    for module in (_download, smallnorb):
        monkeypatch.setattr(module, "read_checksums", lambda name: checksums)
    for kind, content in FILES.items():
        name, compressed = f"{PREFIX}-{kind}.mat", gzip.compress(content)
        (directory / f"{name}.gz").write_bytes(compressed)
        for key, data in [(name, content), (f"{name}.gz", compressed)]:
            checksums[key] = hashlib.sha256(data).hexdigest()
    return directory


@pytest.fixture
def server(source_directory, start_server):
    return start_server(source_directory, smallnorb)


def assert_views_match_plane(views):
    assert_array_equal(views.images, STEREO_IMAGES[[3, 0], 0])
    labels = [views.azimuth_deg, views.elevation_deg, views.lighting]
    assert_array_equal(labels, [[180, 340], [45, 70], [1, 5]])


@pytest.mark.filterwarnings("error")
def test_reads_gzipped_and_uncompressed_files(source_directory):
    assert_views_match_plane(load_smallnorb(source_directory))
    for kind, content in FILES.items():
        (source_directory / f"{PREFIX}-{kind}.mat.gz").unlink()
        (source_directory / f"{PREFIX}-{kind}.mat").write_bytes(content)
        assert_views_match_plane(load_smallnorb(source_directory))


def test_downloads_once_and_replaces_a_corrupt_copy(server, source_directory, cache_directory):
    assert_views_match_plane(load_smallnorb())
    (cache_directory / f"{PREFIX}-dat.mat.gz").write_bytes(b"corrupt")
    assert_views_match_plane(load_smallnorb())
    shutil.rmtree(source_directory)
    assert_views_match_plane(load_smallnorb())


def test_the_home_directory_is_expanded(server, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert download_smallnorb("~/norb") == tmp_path / "norb"
    assert_views_match_plane(load_smallnorb("~/norb"))
    np.savez(tmp_path / "views.npz", **make_view_arrays())
    assert len(read_views("~/views.npz").images) == 24


@pytest.mark.parametrize("fault", ["truncated", "web page", "missing"])
def test_a_failed_download_leaves_no_partial_file(server, source_directory, cache_directory, fault):
    path = source_directory / f"{PREFIX}-dat.mat.gz"
    content = path.read_bytes()
    path.unlink()
    if fault != "missing":
        path.write_bytes(content[:999] if fault == "truncated" else b"<html>Sign in</html>")
    with pytest.raises(OSError, match=r"Could not download an intact .*dat\.mat\.gz"):
        load_smallnorb()
    expected_names = {f"{PREFIX}-{kind}.mat.gz" for kind in FILES} - {path.name}
    assert {cached.name for cached in cache_directory.iterdir()} == expected_names
    path.write_bytes(content)
    assert_views_match_plane(load_smallnorb())


def test_a_connection_error_lists_the_alternatives(server, cache_directory):
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match=r"--data.*turntable"):
        download_smallnorb()
    assert not any(cache_directory.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dat.mat", FILES["dat"][:-1], "truncated"),
        ("dat.mat", b"", "truncated"),
        ("dat.mat", FILES["dat"] + b"\0", "longer"),
        ("dat.mat", encode_matrix(STEREO_IMAGES[:3]), "3 rows"),
        ("dat.mat", encode_matrix(STEREO_IMAGES[..., :50]), "shape"),
        ("dat.mat.gz", gzip.compress(FILES["dat"])[:-4], "ended before"),
        ("dat.mat.gz", gzip.compress(FILES["dat"])[:-8] + bytes(8), "CRC"),
        ("dat.mat.gz", b"<html>Not found</html>", "Not a gzipped"),
        ("info.mat", FILES["cat"], "another kind"),
        ("cat.mat", encode_header((2**31 - 1,), np.int32), "truncated"),
        ("cat.mat", encode_header((-1,), np.int32), "shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_file_raises_an_error_with_its_name(source_directory, name, content, message):
    (source_directory / f"{PREFIX}-{name}").write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is not an intact.*{message}"):
        load_smallnorb(source_directory)


def test_a_checksum_mismatch_warns(source_directory):
    (source_directory / f"{PREFIX}-dat.mat").write_bytes(encode_matrix(255 - STEREO_IMAGES))
    with pytest.warns(UserWarning, match="dat.mat is well-formed, but its checksum"):
        load_smallnorb(source_directory)


def test_a_missing_file_or_toy_raises_a_descriptive_error(source_directory):
    with pytest.raises(FileNotFoundError, match=r"training-cat\.mat"):
        load_smallnorb(source_directory, instance=4)
    with pytest.raises(ValueError, match="no truck number 0"):
        load_smallnorb(source_directory, category="truck")
    with pytest.raises(ValueError, match="from 0 to 9"):
        load_smallnorb(source_directory, instance=10)


def test_the_official_labels_select_the_expected_photographs(data_dir, tmp_path):
    expected = np.load(data_dir / "smallnorb_airplane_0.npz")
    shutil.copytree(data_dir / "smallnorb_labels", tmp_path, dirs_exist_ok=True)
    tmp_path.chmod(0o700)
    # A sparse file of the official size, in which only this plane's rows are nonzero.
    with open(tmp_path / f"{PREFIX}-dat.mat", "wb") as file:
        file.write(encode_header((24300, 2, 96, 96), np.uint8))
        for row, image in zip(expected["source_index"], expected["images"], strict=True):
            file.seek(24 + int(row) * 2 * 96 * 96)
            file.write(image.tobytes())
        file.truncate(447_897_624)
    with pytest.warns(UserWarning) as caught:
        views = load_smallnorb(tmp_path)
    assert ["-dat.mat" in str(warning.message) for warning in caught] == [True]
    for name in ("images", "azimuth_deg", "elevation_deg", "lighting"):
        assert_array_equal(getattr(views, name), expected[name])


def make_view_arrays():
    elevation, azimuth, lighting = np.mgrid[30:41:5, 0:360:90, 0:2].reshape(3, -1)
    images = np.arange(24 * 4, dtype=np.uint8).reshape(24, 2, 2)
    return {
        "images": images,
        "azimuth_deg": azimuth,
        "elevation_deg": elevation,
        "lighting": lighting,
    }


def test_neighbours_are_one_step_apart_under_any_lighting():
    views = Views(**make_view_arrays())[np.random.default_rng(0).permutation(24)]
    azimuth_difference = np.abs(views.azimuth_deg - views.azimuth_deg[:, None])
    elevation_difference = np.abs(views.elevation_deg - views.elevation_deg[:, None])
    expected = np.isin(azimuth_difference, [90, 270]) & (elevation_difference == 0) | (
        azimuth_difference == 0
    ) & (elevation_difference == 5)
    assert_array_equal(views.neighbor_graph().toarray(), expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: {name: array[::-1] for name, array in d.items()},
        lambda d: {name: array.astype(">f4") for name, array in d.items()},
        lambda d: {name: array[..., None] for name, array in d.items()},
        lambda d: {**d, "azimuth_deg": (d["azimuth_deg"] + 180) % 360 - 180, "notes": "mine"},
    ],
)
def test_equivalent_npz_files_give_the_same_views(tmp_path, convert):
    np.savez(tmp_path / "views.npz", **convert(make_view_arrays()))
    views = read_views(tmp_path / "views.npz")
    for name, expected in make_view_arrays().items():
        assert_array_equal(getattr(views, name), expected)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("images", None, r"lacks \['images'\]"),
        ("images", np.zeros((24, 2, 2, 3)), "grey"),
        ("images", np.zeros((24, 4)), "grey"),
        ("images", np.full((24, 2, 2), np.nan), "finite"),
        ("lighting", np.zeros(23), "each of the 24"),
        ("lighting", np.array(["left"] * 24), "numbers"),
        ("lighting", np.array([None] * 24), "Object arrays"),
        ("azimuth_deg", np.deg2rad(make_view_arrays()["azimuth_deg"]), "in degrees"),
        ("azimuth_deg", make_view_arrays()["azimuth_deg"] // 10, "whole circle"),
        ("elevation_deg", np.zeros(24), "two different"),
    ],
)
def test_a_malformed_npz_file_raises(tmp_path, name, array, message):
    arrays = {
        key: value
        for key, value in {**make_view_arrays(), name: array}.items()
        if value is not None
    }
    np.savez(tmp_path / "views.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read_views(tmp_path / "views.npz").neighbor_graph()


def test_a_corrupt_npz_file_raises_or_is_read_correctly(tmp_path):
    path = tmp_path / "views.npz"
    np.savez_compressed(path, **make_view_arrays())
    intact = path.read_bytes()
    for offset in range(0, len(intact), 3):
        for corrupt in (
            intact[:offset],
            intact[:offset] + bytes([intact[offset] ^ 0xFF]) + intact[offset + 1 :],
        ):
            path.write_bytes(corrupt)
            try:
                assert_array_equal(read_views(path).images, make_view_arrays()["images"])
            except ValueError as error:
                assert "views.npz" in str(error)
