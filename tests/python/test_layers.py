"""Includes and imports point one way."""

import ast
import graphlib
import re
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.setups("unregistered")

CORE = ["allocator", "backend/abi", "backend/include", "backend/hash", "backend/embedding"]
READER = ["backend/keys", "backend/files", "backend/serving"]
BELOW_TORCH = [*CORE, *READER, "backend/runtime", "backend/races"]
PAGES = "allocator/pages.h"
KERNELS = [
    "backend/abi",
    "backend/hash",
    "backend/embedding",
    PAGES,
    "backend/runtime/internal_api.h",
]
MAY_INCLUDE = {
    "allocator": [],
    "backend/abi": [],
    "backend/include": [],
    "backend/hash": ["backend/abi"],
    "backend/embedding": ["backend/abi", "backend/hash", PAGES],
    "backend/graph": ["backend/abi", "backend/hash", PAGES],
    "backend/keys": KERNELS,
    "backend/files": [*KERNELS, "backend/keys"],
    "backend/serving": [*KERNELS, *READER],
    "backend/drivers": ["backend/abi", "backend/hash", "backend/embedding", PAGES],
    "backend/drivers/opencl": ["backend/abi"],  # as a vendor's driver, only installed headers
    "backend/runtime": CORE,
    "backend/races": ["allocator", "backend/runtime/internal_api.h"],
    "backend/torch": [*BELOW_TORCH, "LibTorch"],
    "ops": [*BELOW_TORCH, "backend/graph", "backend/torch", "LibTorch"],
}


def home_of(header):
    if re.match("(ATen|c10|caffe2|torch)/", header):
        return "LibTorch"
    public = ("allocator/include", "backend/abi", "backend/include", "backend/serving/include")
    for folder in (".", *public, "ops/include"):
        if (path := ROOT / folder / header).exists():
            return str(path.relative_to(ROOT))
    return None


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_a_layer_includes_only_those_below_it(layer):
    sources = [path for path in (ROOT / layer).rglob("*") if path.suffix in (".h", ".hpp", ".cpp")]
    assert sources
    for source in sources:
        for header in re.findall(r'^#include ["<](.*)[">]', source.read_text(), re.MULTILINE):
            home = home_of(header)
            assert home is None or home.startswith((layer, *MAY_INCLUDE[layer])), (source, header)


PACKAGE = ROOT / "python_ext" / "torch_pinion"
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Also those in functions, and those that only a type checker sees."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                guesses = [(*base, alias.name), (*base, alias.name, "__init__"), base]
                is_built = alias.name in ("_C", "_build_info") or base == ("_build_info",)
                if not is_built:
                    yield next((name for name in guesses if name in MODULES), (*base, "__init__"))


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_or_subpackages_import_each_other():
    modules = {module: set(imports_of(module)) for module in MODULES}
    assert ("_keys", "column") in modules["_tables", "table"]
    assert cycle_in(modules) is None
    folders = {}
    for module, imported in modules.items():
        folders.setdefault(module[0], set()).update({name[0] for name in imported} - {module[0]})
    assert cycle_in(folders) is None


def test_ops_has_no_loose_sources_and_no_folders_that_include_each_other():
    folders = {}
    for path in (ROOT / "ops").rglob("*"):
        if path.suffix in (".h", ".cpp"):
            folder, _, *_ = path.relative_to(ROOT / "ops").parts
            included = re.findall(r'#include "ops/(\w+)/', path.read_text())
            folders.setdefault(folder, set()).update(set(included) - {folder})
    assert "memory" in folders["hash"]
    assert cycle_in(folders) is None


def test_pytorchs_private_names_are_used_only_in_compat():
    private = re.compile(
        r"(?<![\w.])(torch|aten|Tensor|nn|dist|fx)(\.\w+)*\._[a-zA-Z]|from torch\S* import _"
    )
    for module, path in MODULES.items():
        assert module[0] in ("_compat", "_as_cuda") or not private.search(path.read_text()), path


def test_the_tests_can_be_collected_with_the_packages_of_a_bare_gpu_host():
    """One failed import at the top of a module would stop pytest before it ran any test."""
    own = {
        path.stem: path
        for folder in ("tests/python", "benchmarks")
        for path in (ROOT / folder).glob("*.py")
    }
    host = {"numpy", "pandas", "pyarrow", "pytest", "safetensors", "torch", "torch_geometric"}
    imported = ["conftest", *(name for name in own if name.startswith("test_"))]
    for module in imported:  # grows as it is read
        for node in ast.parse(own[module].read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = getattr(node, "module", alias.name).partition(".")[0]
                    assert name in {
                        *own,
                        *host,
                        *sys.stdlib_module_names,
                        "torch_pinion",
                        "warm",
                    }, module
                    imported += [name] * (name in own and name not in imported)
    assert "support" in imported
