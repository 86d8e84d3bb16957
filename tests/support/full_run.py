"""Whether this is the full run, with every route and size: `nox -s tests-full`."""

import os

import pytest

FULL = os.environ.get("DIST_TESTS_FULL") == "1"

only_in_full = pytest.mark.skipif(not FULL, reason="only in the full run")
