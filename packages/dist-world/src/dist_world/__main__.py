"""``python -m dist_world [--json]``."""

import os
import sys

from ._report import main

if __name__ == "__main__":
    sys.exit(main(os.environ))
