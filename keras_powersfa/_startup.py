"""Turns oneDNN on if this process is the package's command, unless the user has chosen otherwise.

Without AVX-512, TensorFlow leaves oneDNN off, and convolutions take twice as long. It reads the
variable once, when imported. Both forms of the command import the package, and with it TensorFlow,
before `cli` runs, so the package imports this module first.
"""

import os
import sys
from pathlib import Path


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:
        # Python is importing the package of `python -m NAME`; NAME precedes the other arguments.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "keras_powersfa"
    return bool(sys.argv) and Path(sys.argv[0]).name in ("powersfa", "powersfa.exe")


if _is_command():
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
