"""Runs clang-tidy on every source of a build, a target at a time.

Parsing LibTorch's headers is most of the work, and a target needs that once. Some checks look only
at the main file, so a target's sources are pasted into one, and findings are mapped back.
"""

import argparse
import bisect
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

# A change of macros makes readability-duplicate-include forget the sources before.
SEPARATOR = "#define PINION_NEXT_SOURCE\n#undef PINION_NEXT_SOURCE\n"


class Unit(NamedTuple):
    flags: list[str]
    sources: list[Path]


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE)]


def compiler_flags(command: str) -> list[str]:
    words = shlex.split(command)[1:]
    return words[: words.index("-o")]


def units_in(build: Path) -> list[Unit]:
    """Each source is in one. The slowest come first, so that the last core does not idle long."""
    units: dict[str, Unit] = {}
    seen: set[Path] = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command = entry["command"]
        sources = [
            path
            for path in sources_of(Path(entry["file"]))
            if path not in seen and "_deps" not in path.parts
        ]
        seen.update(sources)
        target = command.partition(" -o ")[2].partition(".dir/")[0]
        name = entry["file"] if target.endswith("/examples") else target  # each has a main()
        units.setdefault(name, Unit(compiler_flags(command), [])).sources.extend(sources)
    return sorted(
        (unit for unit in units.values() if unit.sources),
        key=lambda unit: ("torch/include" not in str(unit.flags), -len(unit.sources)),
    )


def check(unit: Unit, pasted: Path) -> str:
    """Returns the findings, if there are any."""
    sources = unit.sources
    texts = [source.read_text() + SEPARATOR for source in sources]
    starts = [sum(text.count("\n") for text in texts[:count]) for count in range(len(texts))]
    pasted = pasted.with_suffix(sources[0].suffix)
    pasted.write_text("".join(texts))
    flags = [*unit.flags, *{f"-iquote{path.parent}" for path in sources}]
    command = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT}/.clang-tidy",
        str(pasted),
        "--",
        *flags,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    def original(place: re.Match[str]) -> str:
        index = bisect.bisect_left(starts, int(place[1])) - 1
        return f"{sources[index]}:{int(place[1]) - starts[index]}"

    findings = re.sub(rf"{re.escape(str(pasted))}:(\d+)", original, result.stdout)
    return (
        f"{findings}{result.stderr}clang-tidy failed on {sources[0].parent}\n"
        if result.returncode
        else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    os.nice(19)  # it takes the time that the tests beside it leave idle
    units = units_in(args.build)
    (folder := args.build.resolve() / "tidy").mkdir(exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        findings = "".join(pool.map(check, units, (folder / str(n) for n in range(len(units)))))
    print(f"{findings}clang-tidy read {sum(len(unit.sources) for unit in units)} sources")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
