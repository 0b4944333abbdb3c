"""Runs clang-tidy on every source of a build, a unity group at a time.

Parsing LibTorch's headers is most of the work, and a group needs that once. Some checks look only
at the main file, so a group's sources are pasted into one, and findings are mapped back.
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

ROOT = Path(__file__).resolve().parents[1]

# A change of macros makes readability-duplicate-include forget the sources before.
SEPARATOR = "#define PINION_NEXT_SOURCE\n#undef PINION_NEXT_SOURCE\n"


def sources_of(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE)]


def compiler_flags(command: str) -> list[str]:
    words = shlex.split(command)[1:]
    return words[: words.index("-o")]


def check(entry: dict[str, str], pasted: Path) -> str:
    """Returns the findings, if there are any."""
    sources = sources_of(Path(entry["file"]))
    texts = [source.read_text() + SEPARATOR for source in sources]
    starts = [sum(text.count("\n") for text in texts[:count]) for count in range(len(texts))]
    pasted = pasted.with_suffix(sources[0].suffix)
    pasted.write_text("".join(texts))
    flags = [*compiler_flags(entry["command"]), *(f"-iquote{path.parent}" for path in sources)]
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
    return f"{findings}{result.stderr}{entry['file']} failed\n" if result.returncode else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    os.nice(10)  # tests beside it have deadlines
    database = json.loads((args.build / "compile_commands.json").read_text())
    entries = {tuple(sources_of(Path(entry["file"]))): entry for entry in database}
    ours = {key: entry for key, entry in entries.items() if "_deps" not in key[0].parts}
    (folder := args.build.resolve() / "tidy").mkdir(exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        findings = "".join(
            pool.map(check, ours.values(), (folder / str(n) for n in range(len(ours))))
        )
    print(f"{findings}clang-tidy read {len({path for key in ours for path in key})} sources")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
