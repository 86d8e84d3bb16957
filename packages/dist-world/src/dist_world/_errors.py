"""The errors that all the packages share."""


class DistributedError(RuntimeError):
    """Base class of the errors that the dist-* packages raise themselves."""


class WorldError(DistributedError):
    """A launcher's variable is unusable, or nothing gives the fact that was asked for."""
