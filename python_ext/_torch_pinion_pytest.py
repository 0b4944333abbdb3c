"""The pytest plugin. It is outside the package, so that Pinion is imported only on request."""

import contextlib
import json
import os
from collections.abc import Generator
from typing import Any

import pytest

Wrapper = Generator[None, Any, Any]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("pinion")
    group.addoption(
        "--pinion-check",
        action="store_true",
        help="register Pinion's device, and fail each test that races on its memory",
    )
    group.addoption(
        "--pinion-as-cuda",
        action="store_true",
        help='register Pinion\'s device, and make "cuda" mean it',
    )
    group.addoption("--pinion-devices", type=int, metavar="N", help="register so many devices")
    group.addoption(
        "--pinion-memory", type=int, metavar="BYTES", help="register devices with so much memory"
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Acts this early because a conftest.py may check how many GPUs there are."""
    options = early_config.known_args_namespace
    sizes = {"devices": options.pinion_devices, "device_memory_limit": options.pinion_memory}
    if any(size is not None for size in sizes.values()):
        _register({"driver": os.environ.get("PINION_DRIVER") or "host", **sizes})
    if options.pinion_as_cuda:
        import torch_pinion

        torch_pinion.as_cuda()


def _set_up(name: str, value: dict[str, Any] | None) -> None:
    """Changes one entry of what a process does when it imports Pinion."""
    setup = json.loads(os.environ.get("PINION_SETUP") or "{}") | {name: value}
    os.environ["PINION_SETUP"] = json.dumps(setup)


def _register(arguments: dict[str, Any]) -> None:
    """The variable keeps PINION_DRIVER from registering without the sizes, here and in children."""
    _set_up("register", arguments)
    try:
        import torch_pinion

        torch_pinion.register(**arguments)
    except (RuntimeError, ValueError) as error:
        cause = error.__cause__ or error  # PyTorch wraps what its extensions raise on import
        raise pytest.UsageError(f"--pinion-devices or --pinion-memory: {cause}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "pinion_ignore_races: --pinion-check lets this test race")
    if config.getoption("pinion_check"):
        config.pluginmanager.register(_Checker())


class _Checker:
    """One check lasts for all tests, as a test can race with a fixture that an earlier one made.

    What a test and its own fixtures did is forgotten when it ends.
    """

    def __init__(self) -> None:
        self.check: Any = None
        self.log = ""  # of the child processes' races
        self.mark = 0
        self.ignores = False

    def pytest_sessionstart(self) -> None:
        """By now PINION_DRIVER or a conftest.py may have chosen a driver."""
        import torch_pinion

        if torch_pinion._C.device_count() == 0:
            torch_pinion.register()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Wrapper:
        from torch_pinion import _C
        from torch_pinion._device.races import new_log

        self.log = new_log()
        try:
            with contextlib.closing(_C.RaceCheck()) as self.check:
                return (yield)
        finally:
            _set_up("check_races", None)

    def _ignore(self, ignores: bool) -> None:
        from torch_pinion import _C

        if ignores != self.ignores:
            _C.begin_ignoring_races() if ignores else _C.end_ignoring_races()
        self.ignores = ignores
        _set_up("check_races", None if ignores else {"log": self.log, "reader": os.getpid()})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Wrapper:
        from torch_pinion import _C

        self.mark = _C.mark_accesses()
        self._ignore(item.get_closest_marker("pinion_ignore_races") is not None)
        try:
            return (yield)
        finally:
            self._ignore(False)
            _C.forget_accesses_since(self.mark)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Wrapper:
        """A fixture that other tests share belongs to none of them."""
        from torch_pinion import _C

        if fixturedef.scope == "function":
            return (yield)
        ignores = self.ignores
        self._ignore(False)
        try:
            return (yield)
        finally:
            self.mark = _C.mark_accesses()
            self._ignore(ignores)

    def _reporting(self, is_end: bool) -> Wrapper:
        from torch_pinion._device.races import reporting, take_logged

        with reporting(lambda ends: self.check.take(ends) + take_logged(self.log), is_end):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Wrapper:
        return (yield from self._reporting(is_end=False))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        return (yield from self._reporting(is_end=True))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        return (yield from self._reporting(is_end=False))
