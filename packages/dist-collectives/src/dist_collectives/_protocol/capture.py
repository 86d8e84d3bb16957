"""Refuse what the capture of a CUDA graph could record, but its replay could not repeat."""

from .._errors import GroupError
from .._values.value import Value
from .routes import Routes


def handshake_error(function: str) -> GroupError:
    return GroupError(
        f"A checked {function} cannot be captured in a CUDA graph, as its handshake runs on the "
        "host. Pass check=False, or move the call out of the capture."
    )


def require_on_device(function: str, value: Value, routes: Routes) -> None:
    for index, (_, _, place) in enumerate(value.specs):
        if place == "cpu":
            reason = "is on the CPU, so a replay of this graph would not send it again."
            fix = "Pass tensors on the device, or move the call out of the capture."
            raise GroupError(str(value.error(index, f"{reason} {fix}")))
    if value.specs and routes.device.device.type == "cpu":
        raise GroupError(
            f"This {function} cannot be captured in a graph, as the group sends device "
            'tensors through the host. Use the "nccl" backend, or move it out of the capture.'
        )
