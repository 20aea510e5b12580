"""Fixtures that skip compilation, which takes longer than the short training in these tests."""

import keras
import pytest


def override_compile_options(monkeypatch, **overrides):
    compile_model = keras.Model.compile

    def compile_with_overrides(model, *arguments, **options):
        compile_model(model, *arguments, **(options | overrides))

    monkeypatch.setattr(keras.Model, "compile", compile_with_overrides)


@pytest.fixture
def disable_xla(monkeypatch):
    """Trains without XLA: faster for up to a few hundred steps."""
    override_compile_options(monkeypatch, jit_compile=False, steps_per_execution=1)


@pytest.fixture
def run_eagerly(monkeypatch):
    """Trains without XLA and without tracing: faster for up to a few steps."""
    override_compile_options(
        monkeypatch, jit_compile=False, steps_per_execution=1, run_eagerly=True
    )
