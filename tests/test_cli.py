import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_powersfa.cli import EXPERIMENTS, main


@pytest.fixture(autouse=True)
def experiments(monkeypatch):
    """Replaces every experiment by a stub that records its call, so nothing trains or downloads."""
    state = SimpleNamespace(calls={}, errors={})
    for name in EXPERIMENTS:

        def run_experiment(out, name=name, **options):
            state.calls[name] = (out, options)
            if name in state.errors:
                raise state.errors[name]

        monkeypatch.setitem(
            sys.modules,
            f"keras_powersfa.paper.{name}",
            SimpleNamespace(run_experiment=run_experiment),
        )
    return state


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], (Path("results/linear"), {"quick": False})),
        (["--quick", "--out", "output"], (Path("output"), {"quick": True})),
    ],
)
def test_a_single_experiment_writes_directly_to_the_output_directory(
    experiments, options, expected
):
    assert main(["reproduce", "linear", *options]) == 0
    assert experiments.calls == {"linear": expected}


def test_size_options_reach_the_experiment(experiments):
    assert main(["reproduce", "place_cells", "--width", "240", "--frames", "250000"]) == 0
    assert experiments.calls["place_cells"][1] == {"quick": False, "width": 240, "frames": 250_000}


def test_all_continues_after_a_failure_and_reports_it(experiments, tmp_path, capsys):
    experiments.errors["norb"] = ConnectionError("no network")

    assert main(["reproduce", "all", "--out", "output", "--data", str(tmp_path)]) == 1

    output_directories = {name: out for name, (out, _) in experiments.calls.items()}
    assert output_directories == {name: Path("output", name) for name in EXPERIMENTS}
    assert experiments.calls["norb"][1]["data"] == tmp_path
    assert "norb failed: no network" in capsys.readouterr().err


def test_an_interrupt_stops_all_experiments_and_explains_how_to_resume(
    experiments, tmp_path, capsys
):
    experiments.errors["linear"] = KeyboardInterrupt()
    assert main(["reproduce", "all", "--data", str(tmp_path)]) == 130
    assert list(experiments.calls) == ["linear"]
    assert "resume" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["reproduce", "lineal"], "invalid choice"),
        (["reproduce", "turntable", "--data", "."], "--data is for norb"),
        (["reproduce", "all", "--width", "240"], "--width is for place_cells"),
        (["reproduce", "all", "--data", "missing.npz"], "no such file"),
    ],
)
def test_invalid_arguments_exit_before_any_experiment_runs(experiments, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
    assert not experiments.calls


@pytest.mark.parametrize(
    ("arguments", "user_value", "expected"),
    [
        (["-m", "keras_powersfa", "reproduce", "linear"], None, "1"),
        (["-u", "-mkeras_powersfa"], None, "1"),
        (["powersfa", "reproduce", "linear"], None, "1"),
        (["-m", "keras_powersfa", "reproduce", "linear"], "0", "0"),
        (["-c", "import keras_powersfa"], None, "None"),
        (["-m", "application", "keras_powersfa"], None, "None"),
    ],
)
def test_only_the_command_enables_onednn_before_keras_is_imported(
    tmp_path, monkeypatch, arguments, user_value, expected
):
    variable = "TF_ENABLE_ONEDNN_OPTS"
    (tmp_path / "keras.py").write_text(f"import os; print(os.getenv({variable!r})); exit()")
    (tmp_path / "powersfa").write_text("from keras_powersfa.cli import main")
    (tmp_path / "application").mkdir()
    (tmp_path / "application" / "__init__.py").write_text("import keras_powersfa")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.delenv(variable, raising=False)
    if user_value is not None:
        monkeypatch.setenv(variable, user_value)
    output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
    assert output.strip() == expected
