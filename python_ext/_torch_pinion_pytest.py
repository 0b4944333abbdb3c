"""The pytest plugin. It is outside the package, so that Pinion is imported only on request."""

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--pinion-check",
        action="store_true",
        help="register Pinion's device, and fail each test that races on its memory",
    )
    parser.addoption(
        "--pinion-as-cuda",
        action="store_true",
        help='register Pinion\'s device, and make "cuda" mean it',
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Runs `as_cuda()` this early because a conftest.py may check whether there is a GPU."""
    if early_config.known_args_namespace.pinion_as_cuda:
        import torch_pinion

        torch_pinion.as_cuda()


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("pinion_check"):
        config.pluginmanager.register(_Checker())


class _Checker:
    def pytest_sessionstart(self) -> None:
        """By now PINION_DRIVER or a conftest.py may have chosen a driver."""
        import torch_pinion

        if torch_pinion._C.device_count() == 0:
            torch_pinion.register()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        import torch_pinion

        with torch_pinion.check_races():
            return (yield)
