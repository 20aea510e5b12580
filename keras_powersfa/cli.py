"""The command line: `powersfa reproduce NAME`, or `python -m keras_powersfa reproduce NAME`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_powersfa._version import __version__

EXPERIMENTS = {
    "linear": "Figures 1 and 2: a linear model under four constraints",
    "nonlinear": "Table 1: greedy layer-wise against end-to-end training",
    "iterations": "Figures 8 and 9: the number of power iterations, and a study of gamma",
    "anvil": "Figures 3 and 4: position and rotation from rendered images",
    "norb": "Figures 5 to 7: the smallNORB cylinder (downloads the data unless --data is given)",
    "turntable": "the NORB experiment on a rendered object (needs no download)",
    "warm_start": "the published linear figure and Table 1: training from the greedy solution",
    "place_cells": "the published section 6.2: place and head-direction cells from video",
}
# Each option that only one experiment takes: that experiment, the type, the metavar and the help.
_EXPERIMENT_OPTIONS = {
    "data": ("norb", Path, "PATH", "a directory with the official files, or an .npz of one object"),
    "frames": ("place_cells", int, "N", "the length of the video (the paper's: 250000)"),
    "width": ("place_cells", int, "PIXELS", "the width of a frame (the paper's: 240)"),
    "steps": ("place_cells", int, "N", "MobileNet's number of batches"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit status.

    Args:
        argv: The arguments, by default those of the process.
    """
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    options: dict[str, dict[str, Any]] = {name: {} for name in EXPERIMENTS}
    for option, (name, *_) in _EXPERIMENT_OPTIONS.items():
        if (value := getattr(arguments, option)) is not None:
            # Only `data` is validated here; under "all", another option could fail after hours.
            if arguments.name != name and (arguments.name, option) != ("all", "data"):
                parser.error(f"--{option} is for {name}, not for {arguments.name}")
            options[name][option] = value
    if arguments.data is not None and not arguments.data.expanduser().exists():
        parser.error(f"--data {arguments.data}: no such file or directory")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables contain Δ, which a redirected stream on Windows cannot encode.
        sys.stdout.reconfigure(errors="replace")

    names = EXPERIMENTS if arguments.name == "all" else [arguments.name]
    output_directories = {name: (arguments.out or Path("results")) / name for name in names}
    if arguments.out and arguments.name != "all":
        output_directories[arguments.name] = arguments.out
    failed_names = []
    for name, output_directory in output_directories.items():
        try:
            experiment = importlib.import_module(f"keras_powersfa.paper.{name}")
            experiment.run_experiment(output_directory, quick=arguments.quick, **options[name])
        except (OSError, ValueError, MemoryError) as error:
            print(f"powersfa: {name} failed: {error}", file=sys.stderr)
            failed_names.append(name)
        except KeyboardInterrupt:
            print(
                f"\npowersfa: interrupted. Finished trials are stored in {output_directory}; "
                "run the same command again to resume.",
                file=sys.stderr,
            )
            return 130
    if failed_names and len(output_directories) > 1:
        print(f"powersfa: finished all but {', '.join(failed_names)}.", file=sys.stderr)
    return 1 if failed_names else 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="powersfa", description="Gradient-based Slow Feature Analysis for Keras."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    descriptions = {**EXPERIMENTS, "all": "each of the above, in its own subdirectory"}
    reproduce = parser.add_subparsers(dest="command", required=True).add_parser(
        "reproduce",
        help="run an experiment of the paper",
        description="Runs an experiment of the paper and writes PNG figures and results.json.\n"
        "Figures and tables are numbered as in the review version, unless marked as published.\n"
        "An interrupted run resumes when the command is repeated.",
        epilog="experiments:\n"
        + "\n".join(f"  {name:<13}{text}" for name, text in descriptions.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    reproduce.add_argument("name", choices=descriptions, metavar="NAME", help="see below")
    reproduce.add_argument("--quick", action="store_true", help="run at a reduced size")
    reproduce.add_argument(
        "--out", type=Path, metavar="DIR", help="output directory (default: results/NAME)"
    )
    for option, (name, value_type, metavar, text) in _EXPERIMENT_OPTIONS.items():
        reproduce.add_argument(
            f"--{option}", type=value_type, metavar=metavar, help=f"for {name}: {text}"
        )
    return parser
