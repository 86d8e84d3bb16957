"""The state that replicas share: the leaves of modules, optimizers and nestings of them."""

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from .tree import ByPath, flatten, walk


def state_of(x: Any, path: str = "x", whole: bool = False) -> ByPath:
    """Each leaf and None, with a module's parameters and buffers in the place of the module.

    With `whole`, the rest of its state dict counts too, such as extra state and packed weights.
    """
    flatten(x)  # it refuses a nesting that holds itself
    found = ByPath()
    for name, kind, node in walk(x, path):
        if isinstance(node, Module):
            tensors = *node.named_parameters(name), *node.named_buffers(name)
            found.update(tensors)
            for key, rest in _other_state(node).items() if whole else ():
                found.update(state_of(rest, f"{name}.{key}", whole))
        elif isinstance(node, Optimizer):
            parameters = [each for group in node.param_groups for each in group["params"]]
            states = {
                i: node.state[each] for i, each in enumerate(parameters) if each in node.state
            }
            found.update(state_of(node.param_groups, f"{name}.param_groups"))
            found.update(state_of(states, f"{name}.state"))
        elif kind is None or node is None:
            found[name] = node
    return found


def _other_state(module: Module) -> dict[str, Any]:
    known = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if id(value) not in known}


def holds_optimizer(x: Any) -> bool:
    return any(isinstance(leaf, Optimizer) for leaf in flatten(x))
