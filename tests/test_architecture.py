"""Imports point one way, and a filtered env does without torch."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import safegym

PACKAGE = Path(safegym.__file__).parent
ORDER = ["arrays", "errors", "files", "math", "codegen", "systems", "cbf", "rendering", "envs", "filters", "agents"]
ORDER += ["identification", "evaluation", "training", "export", "commands", "sb3"]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(node):
    """The package's modules that the code imports when it runs as a library, also inside functions."""
    # The one way up: a method that only hands its object to the export package.
    if isinstance(node, ast.FunctionDef) and node.name == "to_casadi":
        return
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}"
            yield from {name if name in MODULES else node.module} & MODULES.keys()
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "__name__ == '__main__'")):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_imports_point_one_way():
    graph = {name: set(imported(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}
    del graph["safegym"], graph["safegym.__main__"]
    graphlib.TopologicalSorter(graph).prepare()
    for module, needs in graph.items():
        for needed in needs:
            assert ORDER.index(needed.split(".")[1]) <= ORDER.index(module.split(".")[1]), f"{module} imports {needed}"


def test_a_wrapped_env_never_imports_torch():
    program = """if True:
        import sys, gymnasium, safegym
        env = safegym.CBFSafetyWrapper(gymnasium.make("safegym/DubinsCar-v0"))
        env.reset(), env.step([0.0])
        print("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_only_codegen_imports_numba():
    for name, path in MODULES.items():
        uses = re.search(r"(?m)^ *(from|import) (numba|llvmlite)", path.read_text(encoding="utf-8"))
        assert not uses or name.startswith("safegym.codegen"), name
