"""Imports run in one direction, as in the table in docs/architecture.md."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import keras_powersfa

PACKAGE_DIRECTORY = Path(keras_powersfa.__file__).parent
# A module may import from its own level and from earlier ones.
LEVELS = [
    ["_startup", "_version", "_backend", "_base.migrations"],
    ["_data"],
    ["_closed_form"],
    ["_base", "solvers", "batches", "datasets", "losses", "metrics"],
    ["layers", "baselines", "plots"],
    ["calibration", "callbacks"],
    ["estimator"],
    ["inspection", "monitoring", "__init__"],
    ["paper", "cli", "__main__"],
]
LEVEL_INDICES = {name: index for index, names in enumerate(LEVELS) for name in names}


def get_component(module_name):
    """Return the entry of `LEVELS` that contains `module_name`, given relative to the package."""
    parts = module_name.split(".")
    if (prefix := ".".join(parts[:2])) in LEVEL_INDICES:
        return prefix
    is_module = any(path.stem == parts[0] for path in PACKAGE_DIRECTORY.iterdir())
    return parts[0] if is_module else "__init__"


def iter_imports():
    """Yield `(importing module, imported name)` for each import within the package."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        importer = ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{importer} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            for name in names:
                package, _, relative_name = name.partition(".")
                if package == "keras_powersfa":
                    yield importer, relative_name


IMPORTS = list(iter_imports())


def test_no_module_imports_from_a_later_level():
    assert IMPORTS
    violations = [
        f"{importer} imports {name}"
        for importer, name in IMPORTS
        if LEVEL_INDICES[get_component(name)] > LEVEL_INDICES[get_component(importer)]
    ]
    assert not violations


def test_layers_do_not_import_batches_directly_or_indirectly():
    edges = {(get_component(importer), get_component(name)) for importer, name in IMPORTS}
    reachable = {"layers"}
    while added := {target for source, target in edges if source in reachable} - reachable:
        reachable |= added
    assert "solvers" in reachable
    assert "batches" not in reachable


def test_only_the_fit_hook_reads_frame_locals():
    paths = [
        path for path in PACKAGE_DIRECTORY.rglob("*.py") if "f_locals" in path.read_text("utf-8")
    ]
    assert paths == [PACKAGE_DIRECTORY / "_backend" / "fit_hook.py"]


def get_module(name):
    """Return the module that defines the imported `name`."""
    path = PACKAGE_DIRECTORY.joinpath(*name.split("."))
    return name if path.is_dir() or path.with_suffix(".py").exists() else name.rpartition(".")[0]


def test_whitening_imports_few_modules_and_layers_have_no_cycle():
    graph = defaultdict(set)
    for importer, name in IMPORTS:
        if importer.startswith("layers."):
            graph[importer.removesuffix(".__init__")].add(get_module(name))
    assert 0 < len(graph["layers.whitening"]) <= 7
    TopologicalSorter(graph).prepare()  # Raises for a cycle.
