"""``pytest -p dist_launch._pytest_plugin`` loads the plugin where the package is not installed."""

import pytest

from ._pytest import plugin


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.is_registered(plugin):  # by the entry point
        config.pluginmanager.register(plugin)
