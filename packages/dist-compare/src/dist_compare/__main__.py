"""`python -m dist_compare` is the `dist-compare` command."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
