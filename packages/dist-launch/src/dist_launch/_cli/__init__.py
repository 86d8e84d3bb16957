"""The ``dist-launch`` command."""
