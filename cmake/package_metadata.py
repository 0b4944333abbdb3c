"""Ties a wheel to the minor version of PyTorch that builds it, in its name and its requirements."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any


class Provider:
    def build_state(self, build_state: str) -> None:
        self._is_source = build_state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], _: Any) -> dict[str, Any]:
        version, torch = settings["version"], settings["torch"]
        if not self._is_source:
            major, minor, *_rest = importlib.metadata.version("torch").split(".")
            version += f"+pt{major}{minor}"
            # Unlike ==2.11.*, this also admits the nightly builds of that version.
            torch = f"torch>={major}.{minor}.0.dev0,<{major}.{int(minor) + 1}.0.dev0"
        return {"version": version, "dependencies": [*settings["others"], torch]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
