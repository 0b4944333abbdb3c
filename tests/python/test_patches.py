"""docs/patches.md lists exactly what Pinion replaces in, or adds to, other libraries."""

import json
import re

import pytest
from support import ROOT, run_script

pytestmark = pytest.mark.setups("unregistered")

PAGE = (ROOT / "docs" / "patches.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
NOT_OBSERVED = ["During one call", "In LibTorch"]


def rows(section):
    """The names in each row's first cell, and its last cell."""
    cells = [line.split("|")[1:-1] for line in SECTIONS[section].splitlines() if line[:3] == "| `"]
    return [(re.findall(r"`(.*?)`", first), last) for first, *_, last in cells]


def matches(pattern, name):
    return re.fullmatch(re.escape(pattern).replace(r"\*\*", ".+").replace(r"\*", r"\w*"), name)


def test_each_step_makes_the_patches_that_its_section_lists():
    output = run_script(ROOT / "tests/python/find_patches.py", GLOO_SOCKET_IFNAME="lo").stdout
    found = json.loads(output.splitlines()[-1])
    assert [*found, *NOT_OBSERVED] == list(SECTIONS)
    for section, names in found.items():
        listed = [pattern for patterns, _ in rows(section) for pattern in patterns]
        unlisted = [name for name in names if not any(matches(each, name) for each in listed)]
        outdated = [each for each in listed if not any(matches(each, name) for name in names)]
        assert (unlisted, outdated) == ([], []), section


@pytest.mark.parametrize("section", NOT_OBSERVED)
def test_the_other_patches_are_in_the_files_that_the_page_names(section):
    assert rows(section)
    for names, place in rows(section):
        source = (ROOT / "docs" / re.search(r"\]\((.*)\)", place)[1]).read_text()
        assert all(re.split(r"\W", name)[-1] in source for name in names), names


def test_each_replacement_of_a_part_of_libtorch_is_listed():
    replaces = re.compile(
        r"SetCPUAllocator|setHostAllocator\(at::kCUDA|addGlobalCallback|pthread_atfork|sigaction"
        r"|set_multithreading_enabled|make_library\(\"c10d|DispatchKey::Conjugate"
    )
    for path in (*ROOT.glob("backend/torch/*"), *ROOT.glob("ops/*/*.cpp")):
        if replaces.search(path.read_text()):
            assert f"(../{path.relative_to(ROOT)})" in SECTIONS["In LibTorch"]
