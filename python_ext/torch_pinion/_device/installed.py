"""Drivers that other packages install, as entry points in the group `torch_pinion.drivers`."""

import os
from importlib import metadata

GROUP = "torch_pinion.drivers"
BUILT_IN = ("host", "sim", "cuda", "opencl")


def names() -> list[str]:
    return [*BUILT_IN, *sorted(metadata.entry_points(group=GROUP).names - {*BUILT_IN})]


def locate(driver: str) -> str:
    """The library of an installed driver. Anything else is left for the loader, unchanged."""
    if driver in BUILT_IN or "/" in driver or driver.endswith(".so"):
        return driver
    entries = {each.value: each for each in metadata.entry_points(group=GROUP, name=driver)}
    if not entries:
        if "." not in driver and (others := names()[len(BUILT_IN) :]):
            raise ValueError(
                f"there is no built-in driver named '{driver}', and the installed ones are "
                f"{', '.join(others)}. Give a library's path, or install its package"
            )
        return driver
    if len(entries) > 1:
        raise ValueError(
            f"several packages install a driver named '{driver}': {', '.join(sorted(entries))}. "
            "Uninstall one, or give the path of the library"
        )
    ((source, entry),) = entries.items()
    try:
        found = entry.load()
        return os.path.abspath(os.fsdecode(found() if callable(found) else found))
    except Exception as error:
        raise RuntimeError(
            f"cannot use the driver '{driver}': its entry point, {source}, must be a library's "
            f"path or a function that returns one. It raised {error!r}"
        ) from error
