"""The package's imports follow one order of layers, and have no cycle."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A module can import from its own layer and from the layers before it.
LAYERS = [
    "checks", "internals", "backends", "runtime", "dispatch", "reference", "kernels", "pointwise",
    "epilogue", "ops", "autograd", "extend", "nn", "patching", "quantization", "benchmark",
    "tuning", "cli", "__main__",
]  # fmt: skip


def build_import_graph():
    """Map each module to the modules that it imports, including in functions and for typing."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("triton_ops/**/*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else base for name in names}
    return {module: imported & paths.keys() for module, imported in graph.items()}


def get_layer_index(module):
    return len(LAYERS) if module == "triton_ops" else LAYERS.index(module.split(".")[1])


def test_modules_import_no_later_layer():
    violations = [
        f"{module} imports {target}"
        for module, targets in build_import_graph().items()
        for target in targets
        if get_layer_index(target) > get_layer_index(module)
    ]
    assert not violations


def test_import_graph_has_no_cycle():
    graph = build_import_graph()
    assert "triton_ops.dispatch.operator" in graph["triton_ops.dispatch.dispatcher"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
