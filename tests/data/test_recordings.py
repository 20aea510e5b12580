"""`Recordings` reads every supported container type, and rejects invalid data."""

import multiprocessing
import operator
import pickle
import tracemalloc

import h5py
import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from oracles import build_linear_model, solve_reference_sfa
from scipy import sparse

from keras_powersfa import GraphBatches, SeriesBatches, calibrate
from keras_powersfa._data.series.recordings import Recordings
from keras_powersfa.baselines import LinearSFA

VALUES = np.random.default_rng(0).integers(0, 2, (40, 3))


def read_all_rows(x):
    return np.concatenate(list(Recordings(x).iter_chunks(size=7)))


def encode_dictionary(values, **options):
    return pa.array(values).dictionary_encode(**options)


CONVERTERS = {
    "nested list": lambda v: v.tolist(),
    "list of rows": list,
    "booleans": lambda v: v.astype(bool),
    "uint16": lambda v: v.astype("uint16"),
    "float16": lambda v: v.astype("float16"),
    "big-endian": lambda v: v.astype(">f4"),
    "objects": lambda v: v.astype(object),
    "column-major": np.asfortranarray,
    "masked": np.ma.masked_invalid,
    "tensor": lambda v: keras.ops.convert_to_tensor(v, "float32"),
    "frame": pd.DataFrame,
    "mixed frame": lambda v: pd.DataFrame(v).astype({0: bool, 1: "Int64", 2: "category"}),
    "polars": lambda v: pl.DataFrame(v).cast(
        {"column_0": pl.Boolean, "column_1": pl.Decimal(9, 2)}
    ),
    "lazy polars": lambda v: pl.LazyFrame(v),
    "pyarrow": lambda v: pa.table(list(v.T), list("abc")),
    "record batch": lambda v: pa.record_batch(list(v.T), list("abc")),
    "pyarrow dictionary": lambda v: pa.table([encode_dictionary(c) for c in v.T], list("abc")),
    "missing names": lambda v: pd.DataFrame(v, columns=["a", np.nan, None]).astype({"a": bool}),
    "xarray": xr.DataArray,
    "sparse": sparse.coo_matrix,
    "zarr": lambda v: zarr.create_array({}, data=v, chunks=(16, 2)),
    "recordings": lambda v: (pd.DataFrame(v[:9]), v[9:9], v[9:].astype(float)),
}


@pytest.mark.core
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("container", CONVERTERS)
def test_every_container_gives_the_same_rows(container):
    x = CONVERTERS[container](VALUES)
    np.testing.assert_array_equal(read_all_rows(x), VALUES)
    expected = solve_reference_sfa(np.split(VALUES, [9]) if container == "recordings" else VALUES)[
        0
    ]
    np.testing.assert_allclose(
        calibrate(build_linear_model(3, 3), SeriesBatches(x)), expected, rtol=1e-4
    )


@pytest.mark.parametrize("container", [np.asarray, list, pd.Series, pl.Series])
def test_one_dimensional_series_is_one_column(container):
    np.testing.assert_array_equal(read_all_rows(container(VALUES[:, 0])), VALUES[:, :1])


def make_array_with_value(value, shape=(40, 3), index=(17, 2), dtype=float):
    x = np.zeros(shape, dtype)
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([VALUES, make_array_with_value(np.nan)], "NaN.* recording 1, row 17, column 2"),
        (make_array_with_value(-np.inf, dtype="float16"), "-inf.* row 17, column 2"),
        (make_array_with_value(1e39), "infinity in float32"),
        (make_array_with_value(np.nan, (9, 4, 4), (8, 1, 3)), r"row 8, column \(1, 3\)"),
        (np.ma.masked_equal(make_array_with_value(-999), -999), "row 17, column 2"),
        ([[1, 2], [None, 3]], "row 1, column 0"),
        (pd.DataFrame({"a": [1, 2], "b": pd.array([1, None])}), "row 1, column 'b'.*times="),
        (pd.DataFrame({"a": [1, 2], "site": ["x", "y"]}), "'site'.* text.*get_dummies"),
        (pd.DataFrame({"t": pd.date_range("2020", periods=2)}), r"set_index\('t'\)"),
        (pd.DataFrame({"t": pd.date_range("2020", periods=2).date}), "'t'.* contains timestamps"),
        ([pd.DataFrame(VALUES), pd.DataFrame(VALUES)[[1, 0, 2]]], "recording 1 differ"),
        (
            pl.DataFrame({"t": pd.date_range("2020", periods=2), "a": [1, 2]}),
            "'t'.* timestamps.*times=",
        ),
        (
            pa.table({"t": pd.date_range("2020", periods=2).date, "a": [1, 2]}),
            "'t'.* contains timestamps",
        ),
        (
            pd.DataFrame({"t": pd.period_range("2020", periods=2, freq="M")}),
            "'t'.* contains timestamps",
        ),
        (pl.DataFrame({"a": [1, 2], "site": ["x", "y"]}), "'site'.* text.*groups="),
        (pl.DataFrame({"a": [1, 2], "b": [True, None]}), "row 1, column 'b'"),
        (sparse.csr_array(make_array_with_value(np.nan)), "row 17, column 2"),
        ([VALUES, VALUES.T], "one shape"),
        ([VALUES, VALUES[:, :, None]], "one shape"),
        ([VALUES, VALUES.astype(str)], "text in recording 1"),
        ([VALUES[:, :0]] * 2, "0 feature"),
        ([[VALUES, VALUES]] * 3, "Flatten"),
        ([[VALUES, VALUES[:9]], [VALUES]], "Flatten"),
        (([[pd.DataFrame(VALUES)]],), "Flatten"),
        ([VALUES, [VALUES, VALUES]], "Flatten"),
        ([np.zeros(4), np.zeros(5)], "several recordings"),
        (VALUES * 1j, "Complex"),
        ([["1", "2"]], "text"),
        ([], "no rows"),
    ],
)
def test_invalid_data_raises_with_its_location(x, message):
    with pytest.raises(ValueError, match=message):
        Recordings(x)


@pytest.mark.parametrize("null_encoding", ["mask", "encode"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: array,
        lambda array: pa.chunked_array([array[:1], array[1:]]),
        lambda array: pd.Series(pd.arrays.ArrowExtensionArray(array)),
    ],
)
def test_null_in_a_pyarrow_dictionary_is_missing(wrap, null_encoding):
    numbers, text = (
        wrap(encode_dictionary(values, null_encoding=null_encoding))
        for values in ([1, 2, None, 3], ["a", "a", None, "b"])
    )
    make_table = pd.DataFrame if isinstance(numbers, pd.Series) else pa.table
    for x, options in [
        (numbers, {}),
        (make_table({"a": numbers}), {}),
        (make_table({"a": numbers, "b": [0.5] * 4}), {}),
        (VALUES[:4], {"times": numbers}),
        (VALUES[:4], {"groups": numbers}),
        (VALUES[:4], {"groups": text}),
    ]:
        with pytest.raises(ValueError, match="row 2"):
            SeriesBatches(x, **options)


@pytest.mark.parametrize(
    "convert",
    [
        pa.RecordBatch.from_pandas,
        xr.DataArray,
        lambda table: xr.DataArray(table.values, {"name": ("b", list(table))}, ("a", "b")),
    ],
)
def test_reordered_columns_raise(convert):
    table = pd.DataFrame(VALUES, columns=list("abc"))
    model = LinearSFA().fit(convert(table))
    np.testing.assert_array_equal(model.transform(convert(table)), model.transform(table))
    with pytest.raises(ValueError, match="names or order"):
        model.transform(convert(table[list("bac")]))


@pytest.mark.parametrize("dtype", [object, float, "Int64", "datetime64[s]"])
@pytest.mark.parametrize("has_signal", [False, True])
def test_column_named_as_a_missing_value_equals_itself(dtype, has_signal):
    labels = pd.Series([1, 2, None, 2, 1] * 8).astype(dtype)
    table = pd.get_dummies(labels, dummy_na=True)
    if has_signal:
        table["signal"] = np.arange(40.0)
    model = pickle.loads(pickle.dumps(LinearSFA().fit([table, table.copy()])))
    np.testing.assert_array_equal(model.transform(table), model.transform(table.to_numpy(float)))
    with pytest.raises(ValueError, match="names or order"):
        model.transform(table.iloc[:, ::-1])


def test_list_of_lazy_frames_is_a_list_of_recordings():
    frames = [pl.LazyFrame(VALUES[:9]), pl.LazyFrame(VALUES[9:])]
    np.testing.assert_array_equal(read_all_rows(frames), VALUES)
    assert SeriesBatches({"a": VALUES, "b": frames}).pairs.pair_count == 38


def test_on_disk_data_matches_in_memory_data(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
    np.save(tmp_path / "x.npy", x)
    memmap = np.load(tmp_path / "x.npy", mmap_mode="r")
    chain = np.eye(300, k=1) + np.eye(300, k=-1)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=x, chunks=(16, 3))
        for on_disk, in_memory in [
            (memmap, x),
            (dataset, x),
            ([dataset, memmap[:1], memmap[:0], dataset], [x, x[:1], x]),
        ]:
            a, b = (SeriesBatches(data, 64, lag=70, seed=0) for data in (on_disk, in_memory))
            np.testing.assert_equal(a[1], b[1])
            expected = solve_reference_sfa(in_memory, lag=70)[0]
            np.testing.assert_allclose(calibrate(build_linear_model(3, 3), a), expected, rtol=1e-4)
        np.testing.assert_equal(
            *(GraphBatches(data, chain, 64, seed=0)[1] for data in (dataset, x))
        )


def measure_peak_training_memory(x, step_count):
    """Return the peak bytes allocated while a model is trained and calibrated on `x`."""
    model = build_linear_model(x.shape[1], 2)
    # Compile the training step on other data first: that is slow under tracemalloc.
    warmup_rows = np.random.default_rng(0).integers(2, size=(1000, x.shape[1])).astype(x.dtype)
    model.fit(SeriesBatches(warmup_rows, steps=1, seed=0), verbose=0)
    tracemalloc.start()
    try:
        batches = SeriesBatches(x, steps=step_count, seed=0)
        model.fit(batches, verbose=0)
        calibrate(model, batches)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_large_memmap_is_not_loaded_into_memory(tmp_path):
    frames = np.memmap(tmp_path / "frames", "uint8", "w+", shape=(50_000, 4096))  # A sparse file.
    frames[:2000] = np.random.default_rng(0).integers(256, size=(2000, 4096), dtype="uint8")
    assert measure_peak_training_memory(frames, 10) < 50e6  # The file has 205 MB.


@pytest.mark.slow
def test_sparse_input_is_not_densified():
    rng = np.random.default_rng(0)
    coordinates = rng.integers(40_000, size=400_000), rng.integers(3000, size=400_000)
    contacts = sparse.csr_array((np.ones(400_000, bool), coordinates))
    assert measure_peak_training_memory(contacts, 3) < 50e6  # A dense copy would have 120 MB.


@pytest.mark.slow
def test_other_processes_reopen_files_by_path(tmp_path):
    x = np.random.default_rng(0).normal(size=(30_000, 6))
    np.save(tmp_path / "x.npy", x)
    memmap = np.load(tmp_path / "x.npy", mmap_mode="r")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=x)
        batches = SeriesBatches([memmap[:100:-2, 1::2], memmap[7:, :3]], seed=0)
        samplers = [batches, SeriesBatches(dataset, seed=0)]
        assert len(pickle.dumps(samplers)) < 10_000
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            actual = pool.map(operator.itemgetter(3), samplers)
        np.testing.assert_equal(actual, [sampler[3] for sampler in samplers])


def test_pickling_preserves_changes_to_copy_on_write_memmap(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((50, 2)))
    memmap = np.load(tmp_path / "x.npy", mmap_mode="c")
    memmap += 1
    assert pickle.loads(pickle.dumps(SeriesBatches(memmap)))[0][0].min() == 1
