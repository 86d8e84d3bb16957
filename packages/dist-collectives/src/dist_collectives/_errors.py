"""The errors that a collective raises."""

from dist_world import DistributedError


class ArgumentError(DistributedError, ValueError, TypeError):
    """An argument is invalid, in the same way on every rank. The group stays usable."""


class MismatchError(DistributedError):
    """The ranks made different calls, or only some were valid. The group stays usable."""


class CollectiveTimeout(DistributedError):
    """A rank did not arrive in time. This ends the group."""


class GroupError(DistributedError):
    """The group cannot serve this call: it is missing or ended, or a rank is dead or excluded."""


class DeviceError(GroupError):
    """The ranks do not each have a device of their own. The group stays usable."""
