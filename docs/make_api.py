"""Writes docs/api.md from the docstrings."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import keras_powersfa
from keras_powersfa import baselines, datasets, inspection, monitoring, plots

PAGE_PATH = Path(__file__).with_name("api.md")
DOCUMENTED_METHODS = (
    "fit",
    "transform",
    "inverse_transform",
    "score",
    "predict",
    "decision_function",
    "compute_contributions",
    "plot",
    "neighbor_graph",
)
INTRODUCTION = """Generated from the docstrings by `docs/make_api.py`. The examples take `np`,
`keras` and the names on this page as imported, each from the module that heads its section."""


def convert_to_markdown(docstring):
    """Convert a Google-style docstring to Markdown, with a bullet list per section."""
    parts = re.split(r"^(Args|Attributes|Returns|Raises|Warns|Example):\n", docstring, flags=re.M)
    blocks = [parts[0].strip()]
    for title, indented in zip(parts[1::2], parts[2::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            body = f"```pycon\n{body}\n```"
        elif title != "Returns":
            body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
        blocks.append(f"**{title}**\n\n{body}")
    return "\n\n".join(blocks)


def iter_entry_blocks(name, target, level):
    """Yield the heading, signature and docstring of `target`, then those of its methods."""
    function = target.__init__ if inspect.isclass(target) else target
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    yield f"{'#' * level} {name}"
    if inspect.isfunction(function):
        yield f"`{name}{inspect.Signature(parameters)}`"
    yield convert_to_markdown(inspect.getdoc(target))
    for method in DOCUMENTED_METHODS:
        if inspect.isclass(target) and hasattr(target, method):
            yield from iter_entry_blocks(f"{name}.{method}", getattr(target, method), level + 1)


def iter_public_modules():
    """Yield each public module, with a dict of its public functions and classes by name."""
    dataset_modules = [
        importlib.import_module(f"{datasets.__name__}.{module_info.name}")
        for module_info in pkgutil.iter_modules(datasets.__path__)
        if not module_info.name.startswith("_")
    ]
    for module in (
        keras_powersfa,
        inspection,
        monitoring,
        baselines,
        plots,
        datasets,
        *dataset_modules,
    ):
        defined_names = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__ and name != "get_or_create_axes"
        ]
        names = getattr(module, "__all__", defined_names)
        yield module, {name: getattr(module, name) for name in names if not name.startswith("_")}


def render_page():
    blocks = ["# API reference", INTRODUCTION]
    for module, targets in iter_public_modules():
        blocks.append(f"## {module.__name__}")
        for name, target in targets.items():
            blocks += iter_entry_blocks(name, target, 3)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
