"""Whether this is the full run, with every route and size: `nox -s tests-full`."""

import os

FULL = os.environ.get("DIST_TESTS_FULL") == "1"
