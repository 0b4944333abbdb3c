"""The manual's code runs, its results are as shown, and its links lead somewhere."""

import ast
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import ROOT, has_opencl, path_with, run_command, run_script

pytestmark = pytest.mark.setups("unregistered")

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# These are what CI and `make release-check` are made of.
BUILDS = ("make ", "pip ", "cmake ")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def with_checks(code):
    """Turns `expression  # tensor(...)` into an assertion about its repr."""
    lines = code.splitlines()
    for node in ast.parse(code).body:
        expression, _, shown = lines[node.lineno - 1].partition("  # ")
        if isinstance(node, ast.Expr) and re.match(r"tensor\(|True$|False$|[\[({\d]", shown):
            squeezed = f"''.join(repr({expression}).split())"
            lines[node.lineno - 1] = (
                f"assert (got := {squeezed}) == {''.join(shown.split())!r}, got"
            )
    return "\n".join(lines)


def programs(page):
    """A block that starts with an import begins a new program. The others go on with the last."""
    found = []
    for code in map(with_checks, blocks(page, "python")):
        found.append(code if code.startswith("import ") else f"{found.pop()}\n{code}")
    return found


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(programs(page))
        if not re.search("import (lightning|accelerate)", code)  # test_sharded_recipes.py has those
    ],
)
def test_python_code_runs(code, tmp_path):
    if re.search(r'"cuda"|\.cuda\(\)', code) and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if '"opencl"' in code and not has_opencl():
        pytest.skip("needs OpenCL")
    script = tmp_path / "example.py"
    pyg = "import pyg_peer; pyg_peer.import_pyg()\n" if "torch_geometric" in code else ""
    script.write_text(pyg + code)
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    run_script(
        script,
        cwd=tmp_path,
        PYTHONPATH=path_with(ROOT / "benchmarks"),
        GLOO_SOCKET_IFNAME="lo",
        **one_rank,
    )


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "sh"))
        if not code.startswith(BUILDS)
    ],
)
def test_shell_code_runs(code, tmp_path):
    if "ruby " in code and not shutil.which("ruby"):
        pytest.skip("needs ruby")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "test_user.py").write_text("def test_it():\n    pass\n")
    path = f"PATH={Path(sys.executable).parent}:$PATH\n"
    run_command("sh", "-ec", path + code, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


@each_page
def test_other_code_is_taken_from_the_examples_that_are_built_and_run(page):
    sources = [
        path.read_text()
        for path in (ROOT / "examples").rglob("*")
        if path.suffix in (".c", ".cpp", ".rb", ".txt")
    ]
    for code in blocks(page, "c", "cpp", "cmake", "ruby"):
        forms = code, textwrap.indent(code, "  ")
        assert any(form in source for form in forms for source in sources), code


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    for page in PAGES[1:]:
        assert f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
