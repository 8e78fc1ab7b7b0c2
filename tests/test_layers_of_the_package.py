"""Imports run one way, no files form a circle, and no part reaches into another's private names."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# A part may import those on earlier lines.
LAYERS = [
    "core",
    "porting",
    "ops tree text",
    "autodiff",
    "methods",
    "graph guards",
    "transforms random linalg files",
    "nn optim",
    "numpy_kernels distributions",
    "compiler",
    "capture eager",
    "data explain exporters",
    "checkpoint",
    "parallel testing",
    "complex_values",
    "fft",
    "__init__",
    "__main__",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "minigrad").rglob("*.py")
}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in FILES.items()}
NODES = {name: list(ast.walk(ast.parse(text))) for name, text in TEXT.items()}


def part_of(module):
    return f"{module}.__init__".split(".")[1]


def imports_of(module):
    """Those inside functions and for type checkers count too."""
    for node in NODES[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            yield from (inner if (inner := f"{node.module}.{a.name}") in FILES else node.module for a in node.names)


def test_a_part_imports_only_earlier_layers():
    pairs = {(part_of(module), part_of(other)) for module in FILES for other in imports_of(module)}
    assert [(a, b) for a, b in pairs if a != b and LEVEL[b] >= LEVEL[a]] == []


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in FILES}).static_order()
    assert set(order) == set(FILES)


def test_the_compilers_shared_passes_import_no_target():
    drivers = {"minigrad.compiler.pipeline", "minigrad.compiler.code_cache", "minigrad.compiler.timing"}
    shared = [module for module in FILES if module.rpartition(".")[0] == "minigrad.compiler" and module not in drivers]
    targets = tuple(f"minigrad.compiler.{target}." for target in ("cpu", "cuda", "portable"))
    assert [(module, other) for module in shared for other in imports_of(module) if other.startswith(targets)] == []


def test_layers_and_optimizers_never_name_the_tracer():
    for module, text in TEXT.items():
        if part_of(module) in ("nn", "optim"):
            assert not re.search(r"(?i)trace_?cache|cached_?trace|\btracer|mode\.interpreter|in_jit", text), module
            assert "graph" not in map(part_of, imports_of(module))


def test_a_private_name_stays_in_its_part():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    defined = {
        part: {"_replace", "_fields", "_getframe", "_at_fork_reinit", "_handle", "_name", "_reconstruct"}
        for part in LEVEL
    }  # Python's own
    for module, nodes in NODES.items():
        for node in nodes:
            if isinstance(node, ast.FunctionDef) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                defined[part_of(module)].add(getattr(node, "name", None) or node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
                defined[part_of(module)].add(node.attr)
    strangers = []
    for module, nodes in NODES.items():
        for node in nodes:
            if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_self(node.value):
                strangers += [(module, node.attr)] * (node.attr not in {*defined[part_of(module)], "_padding"})
            elif isinstance(node, ast.ImportFrom) and node.module in FILES:
                strangers += [(module, alias.name) for alias in node.names if is_private(alias.name)]
    assert strangers == []


def is_self(node):
    return ast.unparse(node) in ("self", "super()")


@pytest.mark.slow
def test_importing_frees_no_large_block():
    """Freeing one raises glibc's thresholds for the whole process."""
    program = (
        "import numpy, tracemalloc; tracemalloc.start(); import minigrad; from minigrad import jit, optim;"
        "now, peak = tracemalloc.get_traced_memory(); assert peak - now < 8e6, (now, peak)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
