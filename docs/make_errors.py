"""Rewrites the list of messages at the end of docs/errors.md from the source."""

import ast
import re
from pathlib import Path

PAGE_PATH = Path(__file__).with_name("errors.md")
PACKAGE_DIRECTORY = PAGE_PATH.parents[1] / "keras_powersfa"
HEADING = "## Every message"
SECTIONS = {
    "Data": ("_data", "_closed_form", "batches"),
    "Layers and losses": ("layers", "solvers", "losses", "metrics", "_backend"),
    "Calibration": ("calibration", "callbacks"),
    "Estimators": ("_base", "estimator"),
    "Monitoring": ("monitoring",),
    "Baselines": ("baselines",),
    "Inspection and plots": ("inspection", "plots"),
    "Data sets and experiments": ("datasets", "paper", "cli"),
}


def extract_text(node, named_strings):
    """Return the string value of `node`, with an ellipsis for each part computed at run time."""
    match node:
        case ast.Constant(str(value)):
            return value
        case ast.JoinedStr(parts):
            return "".join(extract_text(part, named_strings) for part in parts)
        case ast.BinOp(left, ast.Add(), right):
            return extract_text(left, named_strings) + extract_text(right, named_strings)
        case ast.FormattedValue(value):
            return extract_text(value, named_strings)
        case ast.Name(name) | ast.Call(ast.Attribute(attr=name)) if name in named_strings:
            return extract_text(named_strings[name], {})
    return "…"


def collect_named_strings(tree):
    """Map variable and function names to the strings of over four words they hold or return."""
    named_strings = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.FunctionDef(
                name, _, [ast.Return(value)]
            ):
                if len(extract_text(value, {}).split()) > 4:
                    named_strings[name] = value
    return named_strings


def iter_messages(path):
    """Yield the error and warning messages of the module at `path`, in source order."""
    tree = ast.parse(path.read_text("utf-8"))
    named_strings = collect_named_strings(tree)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    for call in sorted(calls, key=lambda call: call.lineno):
        name = ast.unparse(call.func)
        if re.fullmatch(r"[A-Z]\w*Error|warn|check_condition|parser\.error", name):
            message = extract_text(call.args[-1 if name == "check_condition" else 0], named_strings)
            if message != "…":
                yield " ".join(message.split()) + (" *(warning)*" if name == "warn" else "")


def render_page():
    blocks = [PAGE_PATH.read_text("utf-8").partition(HEADING)[0] + HEADING]
    blocks.append(
        "Listed from the source by `docs/make_errors.py`. An ellipsis stands for a value."
    )
    for title, module_names in SECTIONS.items():
        paths = [
            path
            for name in module_names
            for path in sorted(
                [*PACKAGE_DIRECTORY.glob(f"{name}.py"), *PACKAGE_DIRECTORY.glob(f"{name}/**/*.py")]
            )
        ]
        lines = dict.fromkeys(f"- {message}" for path in paths for message in iter_messages(path))
        blocks += [f"### {title}", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
