"""``python -m dist_launch`` is the ``dist-launch`` command."""

from ._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
