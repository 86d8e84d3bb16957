"""These tests also run where neither torch nor dist-launch is installed."""

import pytest

import dist_world


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("dist_launch"):
        config.addinivalue_line("markers", "ranks(*sizes): needs dist-launch's pytest plugin")


@pytest.fixture(autouse=True)
def launched(request, monkeypatch):
    """Starts each test with no launcher's variables. ``launched(RANK=1)`` sets some."""
    has_plugin = request.config.pluginmanager.has_plugin("dist_launch")
    if request.node.get_closest_marker("ranks") and not has_plugin:
        pytest.skip("needs torch and dist-launch")
    for name in dist_world.launcher_variables():
        monkeypatch.delenv(name, raising=False)

    def export(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return export
