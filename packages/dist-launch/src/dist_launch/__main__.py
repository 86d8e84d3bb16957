"""``python -m dist_launch`` is the ``dist-launch`` command."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
