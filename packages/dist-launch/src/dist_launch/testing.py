"""For tests that are marked ``ranks``. Needs pytest."""

from ._pytest.fixtures import rank_fixture

__all__ = ["rank_fixture"]
