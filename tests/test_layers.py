"""The shape of the source: imports run downwards, and never in a circle."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top down. A layer may import those below it, and its neighbours on the same line.
LAYERS = [
    ["_cli", "lab", "__main__"],
    ["bench"],
    ["_training", "models", "metrics", "datasets"],
    ["_checkpoint", "_data"],
    ["_distributed", "_frozen"],
    ["_nn", "optim", "ops"],
    ["_storage"],
    ["_base"],
    ["_compat"],
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def _modules():
    found = {}
    for root, package in [(ROOT, "embkit"), (ROOT / "kernels", "embkit_kernels")]:
        for path in (root / package).rglob("*.py"):
            name = ".".join(path.relative_to(root).with_suffix("").parts)
            found[name.removesuffix(".__init__")] = path
    return found


MODULES = _modules()


def imports_of(name):
    """Our modules that one imports, even inside a function or only for types."""
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                found.add(
                    f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source
                )
    return found & MODULES.keys()


def depth_of(name):
    if name.startswith("embkit_kernels"):
        return len(LAYERS)
    return -1 if name == "embkit" else DEPTH[name.split(".")[1]]


def test_imports_run_downwards():
    pairs = [(name, other) for name in MODULES for other in imports_of(name)]
    assert ("embkit._nn.lookup", "embkit._storage.store") in pairs
    assert [pair for pair in pairs if depth_of(pair[1]) < depth_of(pair[0])] == []


def test_there_is_no_import_circle():
    order = list(graphlib.TopologicalSorter({n: imports_of(n) for n in MODULES}).static_order())
    assert order.index("embkit._storage.store") < order.index("embkit._nn.lookup")


@pytest.mark.parametrize("name", [name for name in DEPTH if (ROOT / "embkit" / name).is_dir()])
def test_each_folder_has_its_tests(name):
    assert list((ROOT / "tests" / name.lstrip("_")).glob("test_*.py"))


def test_one_file_uses_torchs_private_names():
    private = re.compile(r"torch\.(\w+\.)*_[A-Za-z]|from torch[\w.]* import _|\._version\b")
    users = [name for name, path in MODULES.items() if private.search(path.read_text())]
    assert [n for n in users if n.startswith("embkit.")] == ["embkit._base.torch_internals"]
