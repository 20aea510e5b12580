"""Runs the scripts in tests/scripts in subprocesses."""

import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_script(script, *arguments, backend="tensorflow"):
    if find_spec(backend) is None:
        pytest.skip(f"needs the {backend} extra")
    command = [sys.executable, Path(__file__).parent / "scripts" / script, *map(str, arguments)]
    environment = {**os.environ, "KERAS_BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("KERAS_X64_MODE", None)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_processes(*processes, expected_return_code=0):
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert process.returncode == expected_return_code, output
    finally:
        for process in processes:
            process.kill()
