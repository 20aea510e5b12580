import dataclasses
import json
from importlib import metadata

import numpy as np
import pytest
from matplotlib.figure import Figure

from keras_powersfa import __version__
from keras_powersfa.paper.harness import store
from keras_powersfa.paper.harness.report import print_table
from keras_powersfa.paper.harness.store import Experiment


def fail_if_called():
    raise AssertionError("a finished trial was repeated")


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


def test_results_contain_settings_versions_and_trials(tmp_path):
    settings = dataclasses.make_dataclass("Settings", ["sizes"])((1, np.int64(2)))
    experiment = Experiment("demo", tmp_path / "new" / "directory", settings)
    experiment.run_trial(
        "a", lambda: {"delta": np.float32(0.5), "diverged": [np.nan, np.inf]}, seed=3
    )
    assert not read_results(experiment.output_directory)["complete"]

    record = experiment.save_summary({"best": np.arange(2)})

    assert record == read_results(experiment.output_directory)
    assert record["complete"] and record["summary"] == {"best": [0, 1]}
    assert record["settings"] == {"sizes": [1, 2]}
    assert record["versions"]["numpy"] == np.__version__
    assert record["backend"] in record["versions"]
    trial = record["trials"]["a"]
    assert (trial["delta"], trial["diverged"], trial["seed"]) == (0.5, [None, None], 3)


def test_an_interrupted_run_resumes_with_its_arrays(tmp_path):
    def raise_interrupt():
        raise KeyboardInterrupt

    first = Experiment("demo", tmp_path, {})
    first.run_trial("a/0", lambda: {"features": np.eye(3, dtype="float32"), "delta": 1})
    with pytest.raises(KeyboardInterrupt):
        first.run_trial("b", raise_interrupt)

    second = Experiment("demo", tmp_path, {})
    restored = second.run_trial("a/0", fail_if_called)
    np.testing.assert_array_equal(restored["features"], np.eye(3, dtype="float32"), strict=True)
    assert second.run_trial("b", lambda: {"delta": 2})["delta"] == 2


def test_a_trial_whose_arrays_were_deleted_runs_again(tmp_path):
    Experiment("demo", tmp_path, {}).run_trial("a", lambda: {"y": np.zeros(2)})
    next(tmp_path.rglob("*.npz")).unlink()
    assert Experiment("demo", tmp_path, {}).run_trial("a", lambda: {"y": np.ones(2)})["y"].all()


def test_a_trial_depends_only_on_its_seed(tmp_path):
    def draw_random_value():
        return {"value": np.random.random()}  # noqa: NPY002 - the global generator is under test

    experiment = Experiment("demo", tmp_path, {})
    a, b, c = (
        experiment.run_trial(str(i), draw_random_value, seed=s)["value"]
        for i, s in enumerate([1, 2, 1])
    )
    assert a == c != b


@pytest.mark.parametrize("difference", ["settings", "name", "versions"])
def test_runs_with_another_fingerprint_are_archived_and_restored(tmp_path, monkeypatch, difference):
    (tmp_path / "user.png").write_text("a user's file")
    first = Experiment("demo", tmp_path, {"size": 1})
    first.run_trial("a", lambda: {"y": np.zeros(2)})
    first.save_figure("figure", Figure((1, 1)))
    figure_bytes = (tmp_path / "figure.png").read_bytes()

    with monkeypatch.context() as patch:
        if difference == "versions":
            patch.setattr(store, "_get_versions", lambda: {"keras": "0"})
        name = "other" if difference == "name" else "demo"
        second = Experiment(name, tmp_path, {"size": 2 if difference == "settings" else 1})
        assert [path.name for path in tmp_path.glob("*.png")] == ["user.png"]
        assert second.run_trial("a", lambda: {"y": np.ones(2)})["y"].all()
        second.save_figure("figure", Figure((2, 2)))

    restored_run = Experiment("demo", tmp_path, {"size": 1})
    assert not restored_run.run_trial("a", fail_if_called)["y"].any()
    assert (tmp_path / "figure.png").read_bytes() == figure_bytes


def test_two_runs_in_one_directory_both_keep_their_trials(tmp_path):
    runs = [Experiment("demo", tmp_path, {"size": size}) for size in (0, 1)]
    for key in "ab":
        for size, run in enumerate(runs):
            run.run_trial(key, lambda size=size: {"size": size})
    for size in (0, 1):
        resumed = Experiment("demo", tmp_path, {"size": size})
        assert [resumed.run_trial(key, fail_if_called)["size"] for key in "ab"] == [size, size]


@pytest.mark.parametrize("content", [b'{"accuracy": 1}', b'{"trials": ', b"[]", b"\xff\x00\xfe"])
def test_an_unrecognized_results_file_is_not_overwritten(tmp_path, content):
    (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(FileExistsError, match="--out"):
        Experiment("demo", tmp_path, {})
    assert (tmp_path / "results.json").read_bytes() == content


def test_tables_are_aligned_markdown(capsys):
    print_table("Title", ["Name", "Δ"], [["linear", np.float32(0.123456)]])
    assert capsys.readouterr().out.strip().splitlines()[2:] == [
        "| Name   | Δ      |",
        "| ------ | ------ |",
        "| linear | 0.1235 |",
    ]


@pytest.mark.parametrize(
    "corrupt", [lambda b: b"", lambda b: b[:-30], lambda b: b[:60] + bytes(20) + b[80:]]
)
def test_a_trial_with_corrupt_arrays_runs_again(tmp_path, corrupt):
    def run_trial(value):
        return Experiment("demo", tmp_path, {}).run_trial("a", lambda: {"y": np.arange(99) + value})

    run_trial(0)
    (arrays_path,) = tmp_path.glob("arrays/*/*.npz")
    arrays_path.write_bytes(corrupt(arrays_path.read_bytes()))
    assert run_trial(5)["y"][0] == run_trial(7)["y"][0] == 5


def test_version_lookup_works_without_package_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"mdp": "3.6"}.__getitem__)
    assert (
        Experiment("demo", tmp_path, {}).save_summary({})["versions"]["keras-powersfa"]
        == __version__
    )


def test_trials_of_another_revision_are_not_resumed(tmp_path, monkeypatch):
    Experiment("demo", tmp_path, {}).run_trial("only", lambda: {"value": 1})
    monkeypatch.setattr("keras_powersfa.paper.harness.store._REVISION", 0)
    assert Experiment("demo", tmp_path, {}).run_trial("only", lambda: {"value": 2})["value"] == 2
