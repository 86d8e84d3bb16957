"""One level of a nesting: open a container, and make one of its class that holds other children.

Its children come in an order that every rank shares. It may hold more than those. What its
constructor derives from them, it derives again. The rest are its settings: ranks must agree on
them, and the result gets them.
"""

import array
import contextlib
import copy
import dataclasses
import functools
import sys
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import ArgumentError
from .._internals import pytree_rules
from .spelling import NotPlain, attributes, plain_key, spell, spell_key

# A container's kind, the labels of its children, and the children. The kind is "None", "dict",
# "list" or "tuple"; or "namedtuple", "dataclass", "tensordict" or "pytree" and a class's name.
Node = tuple[str, Sequence[Hashable], Sequence[Any]]

_LEAVES = (Tensor, float, int, str, bytes, bytearray, range, memoryview, array.array)


def open_node(x: Any) -> Node | None:
    """One level of a nesting, or None for a leaf. `None` itself is an empty container."""
    if isinstance(x, _LEAVES):
        return None
    if x is None:
        return "None", (), ()
    if isinstance(x, (dict, UserDict)):
        return _open_mapping(x)
    if isinstance(x, (list, deque)):
        return "list", range(len(x)), x
    cls = type(x)
    if isinstance(x, tuple):
        if hasattr(x, "_fields"):
            return f"namedtuple {cls.__name__}", x._fields, x
        return "tuple", range(len(x)), x
    if is_tensordict(x):
        return f"tensordict {cls.__name__}", *_open_mapping(_tensordict_children(x))[1:]
    if rules := pytree_rules(cls):
        children = list(rules.flatten_fn(x)[0])
        return f"pytree {cls.__name__}", range(len(children)), children
    if hasattr(cls, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(x))
        return f"dataclass {cls.__name__}", names, [getattr(x, name) for name in names]
    if isinstance(x, Mapping):
        return _open_mapping(x)
    return ("list", range(len(x)), list(x)) if isinstance(x, Sequence) else None


def _open_mapping(x: Mapping[Any, Any]) -> Node:
    keys = tuple(sorted(x)) if set(map(type, x)) == {str} else _sorted_keys(x)
    return "dict", keys, [x[key] for key in keys]


def _sorted_keys(x: Mapping[Any, Any]) -> tuple[Hashable, ...]:
    """Strings first. Ranks know the other keys only by their text."""
    keys = [plain_key(key) for key in x]
    by_text: dict[str, Hashable] = {}
    for key in keys:
        if not isinstance(key, str):
            text = spell_key(key)
            if text in by_text:
                raise ArgumentError(
                    f"A dict has several keys that print as {text}, so the ranks cannot match "
                    "them. Use strings, numbers or tuples as keys, or give each its own repr."
                )
            by_text[text] = key
    names = sorted([key for key in keys if isinstance(key, str)])
    return (*names, *[by_text[text] for text in sorted(by_text)])


def key_order(x: Any, node: Node) -> Sequence[int]:
    """The positions among the children of a container's keys, in its own order."""
    kind, labels, _ = node
    if kind != "dict" and not kind.startswith("tensordict"):
        return ()
    positions = {label: position for position, label in enumerate(labels)}
    return [positions[key] for key in (x if kind == "dict" else _tensordict_children(x))]


_CONVERT = "Convert it to a plain dict, list or tuple first."


class Recipe(NamedTuple):
    """How to make one container.

    Attributes:
        way: "bare" skips the constructor, "items" gives it one argument, and "spread" one for each
            child. "pytree" and "tensordict" follow those libraries.
        order: The children in the order of its keys, if it has any.
        mirrored: The attributes that stand for the child of the same name.
        state: Its settings by name, or what the library needs.
        settings: The text of the state that ranks compare.
    """

    cls: Any
    way: str
    order: Sequence[int] = ()
    mirrored: Sequence[str] = ()
    state: Any = None
    settings: str = ""


def recipe_for(x: Any, node: Node) -> Recipe:
    """A recipe that has been seen to work, or that a library gives; otherwise an ArgumentError."""
    cls, family, order = type(x), node[0].partition(" ")[0], key_order(x, node)
    if family == "pytree":
        context = pytree_rules(cls).flatten_fn(x)[1]
        return Recipe(cls, family, state=context, settings=_text(cls, "context", context))
    if family == "tensordict":
        state, compared = _tensordict_state(x)
        return Recipe(cls, family, order, state=state, settings=_settings(cls, compared))
    extra = _extra(x, node)
    needs_constructor = bool(_compared(cls, extra))
    for way in ("items", "spread", "bare") if needs_constructor else ("bare", "items", "spread"):
        mirrored = _mirrored(extra, node) if way == "bare" else []
        recipe, fresh = Recipe(cls, way, order, mirrored, {}), None
        with contextlib.suppress(Exception):
            fresh = _trial(recipe, node)
        if fresh is not None:
            state = _not_derived(x, extra, fresh, _extra(fresh, node))
            return recipe._replace(state=state, settings=_settings(cls, state))
    raise ArgumentError(f"A {cls.__name__} cannot be rebuilt with other values in it. {_CONVERT}")


def _extra(x: Any, node: Node) -> dict[str, Any]:
    """The attributes that are neither the children, nor where a known class keeps those."""
    found = attributes(x)
    ignored = ["__orig_class__", *(node[1] if node[0].startswith("dataclass") else ())]
    ignored += ["data"] * isinstance(x, (UserDict, UserList)) + ["maps"] * isinstance(x, ChainMap)
    if isinstance(x, defaultdict):
        found["default_factory"] = x.default_factory
    elif isinstance(x, deque) and x.maxlen is not None:
        found["maxlen"] = x.maxlen
    return {
        name: value
        for name, value in found.items()
        if name not in ignored
        and not isinstance(getattr(type(x), name, None), functools.cached_property)
    }


def _mirrored(extra: dict[str, Any], node: Node) -> list[str]:
    pairs = zip(node[1], node[2], strict=True)
    return [str(label) for label, child in pairs if label in extra and extra[str(label)] is child]


def _trial(recipe: Recipe, node: Node) -> Any:
    """A container with the same children as the given one, or an exception."""
    kind, labels, children = node
    if recipe.way == "bare" or not kind.startswith("dataclass"):
        return build(recipe, node)
    # A __post_init__ may work in place, so it gets copies.
    copies = copy.deepcopy(children, {id(t): t.detach().clone() for t in _tensors(children)})
    fresh = build(recipe, (kind, labels, copies))
    return fresh if _same(copies, children, True, set()) else None


def _tensors(x: Any) -> list[Tensor]:
    node = open_node(x)
    if node is None:
        return [x] if isinstance(x, Tensor) else []
    return [tensor for child in node[2] for tensor in _tensors(child)]


def _not_derived(x: Any, old: dict[str, Any], fresh: Any, new: dict[str, Any]) -> dict[str, Any]:
    state = {}
    for name, value in old.items():
        if name in new and _same(value, new[name], True, {(id(x), id(fresh))}):
            continue
        is_reset = name in new and name.startswith("_")
        if is_reset and not (hasattr(value, "shape") or _tensors(value)):
            try:
                spell(value)
            except NotPlain:  # a cache, such as a tokenizer's, which the constructor has reset
                continue
        state[name] = value
    return state


def _settings(cls: type, state: dict[str, Any]) -> str:
    return ", ".join(_text(cls, name, state[name]) for name in sorted(_compared(cls, state)))


def _compared(cls: type, state: dict[str, Any]) -> set[str]:
    """Not a defaultdict's factory, which is part of its type, nor a state dict's versions."""
    names, versions = set(state), state.get("_metadata", {})
    if issubclass(cls, defaultdict):
        names.discard("default_factory")
    is_state_dict = cls is OrderedDict and type(versions) is OrderedDict
    if is_state_dict and all(type(v) is dict and "version" in v for v in versions.values()):
        names.discard("_metadata")
    return names


def _text(cls: type, name: str, value: object) -> str:
    try:
        return f"{name}={spell(value)}"
    except NotPlain:
        raise ArgumentError(
            f"A {cls.__name__} cannot be rebuilt: beside its items it has `{name}`, which is not "
            f"plain data and would stay this rank's own. {_CONVERT}"
        ) from None


def _same(a: Any, b: Any, by_value: bool, seen: set[tuple[int, int]]) -> bool:
    """Whether two objects hold the same. Only `by_value` may they hold copies of a tensor."""
    if a is b or (id(a), id(b)) in seen:
        return True
    if type(a) is not type(b):
        return False
    one, other = open_node(a), open_node(b)
    if one and other:
        pairs, seen = zip(one[2], other[2], strict=False), {*seen, (id(a), id(b))}
        return one[1] == other[1] and all(_same(*pair, by_value, seen) for pair in pairs)
    if hasattr(a, "shape"):
        return by_value and a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if hasattr(a, "__func__"):  # a method of the container
        return bool(a.__func__ is b.__func__)
    if found := attributes(a):
        return _same(found, attributes(b), by_value, {*seen, (id(a), id(b))})
    return bool(a == b)


def build(recipe: Recipe, node: Node) -> Any:
    """A container with the children of `node`."""
    cls, way, order, _, state, _ = recipe
    _, labels, children = node
    try:
        if way == "pytree":
            return pytree_rules(cls).unflatten_fn(list(children), state)
        items: dict[Any, Any] = {labels[position]: children[position] for position in order}
        if way == "tensordict":
            result = _build_tensordict(cls, items, state)
        else:
            result = _construct(recipe, node, items)
        # A constructor may mean something else by its arguments, or change them.
        made = open_node(result)
        if made and made[1] == labels and _same(list(made[2]), list(children), False, set()):
            return result
        raise TypeError("it does not keep what it is given")
    except Exception as error:
        raise ArgumentError(
            f"A {cls.__name__} cannot be rebuilt with other values in it: {error}. {_CONVERT}"
        ) from error


def _construct(recipe: Recipe, node: Node, items: dict[Any, Any]) -> Any:
    (cls, way, _, mirrored, state, _), (kind, labels, children) = recipe, node
    values, named = list(children), dict(state)
    if kind.startswith("dataclass"):
        fields: dict[Any, Any] = dict(zip(labels, children, strict=True))
        given = {f.name: fields.pop(f.name) for f in dataclasses.fields(cls) if f.init}
        result = object.__new__(cls) if way == "bare" else cls(**given)
        named |= fields | given if way == "bare" else fields
    elif way == "bare":
        result = _bare(cls, items if kind == "dict" else values)
        named |= {name: items[name] for name in mirrored}
    elif kind == "dict":
        result = cls(items) if way == "items" else cls(**items)
    else:
        result = cls(values) if way == "items" else cls(*values)
    if isinstance(result, deque) and "maxlen" in named:
        deque.__init__(result, values, named.pop("maxlen"))
    for name, value in named.items():
        object.__setattr__(result, name, value)
    return result


def _bare(cls: Any, contents: dict[Hashable, Any] | list[Any]) -> Any:
    """Fill a built-in base class, past any method of `cls` that changes or refuses items."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, contents)
    base: Any = next(
        each
        for each in (OrderedDict, dict, list, deque, UserDict, UserList)
        if issubclass(cls, each)
    )
    result = base.__new__(cls)
    if base in (UserDict, UserList):
        object.__setattr__(result, "data", contents)
    elif isinstance(contents, dict):
        for key, child in contents.items():
            base.__setitem__(result, key, child)
    else:
        base.extend(result, contents)
    return result


# The pytree rules of the tensordict package keep the batch size of one rank's value, or guess
# another, and a gather changes it. So its containers have rules of their own here.


def is_tensordict(x: object) -> bool:
    """Whether it is a container of the tensordict package, or the class of one."""
    package = sys.modules.get("tensordict")
    return package is not None and bool(package.is_tensor_collection(x))


def _holds_tensors(entry: object) -> bool:
    package = sys.modules["tensordict"]
    is_data = isinstance(entry, (package.NonTensorData, package.NonTensorStack))
    return isinstance(entry, Tensor) or (is_tensordict(entry) and not is_data)


def _tensordict_children(x: Any) -> dict[str, Any]:
    package = sys.modules["tensordict"]
    if not (package.is_tensorclass(x) or issubclass(type(x), package.TensorDict)):
        raise ArgumentError(
            f"A {type(x).__name__} is a view of other values, and cannot be rebuilt. "
            "Call .to_tensordict() first."
        )
    return {key: entry for key, entry in x.items() if _holds_tensors(entry)}


def _tensordict_state(x: Any) -> tuple[dict[str, Any], Any]:
    """All but the children; and the part of that which must be equal on all ranks."""
    package, own = sys.modules["tensordict"], _tensordict_children(x)
    if not _holds_tensors(x) or any(isinstance(e, package.NonTensorStack) for _, e in x.items()):
        raise ArgumentError(
            f"A {type(x).__name__} with objects in its rows cannot be rebuilt. "
            "Leave those entries out, or use all_gather_object or broadcast_object."
        )
    if dataclasses.is_dataclass(x):
        data = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if f.name not in own}
    else:
        data = {key: x[key] for key, _ in x.items() if key not in own}
    batch, names = tuple(x.batch_size), list(x.names)
    dims = min([child.ndim for child in own.values()], default=0)
    found = {"batch": batch, "names": names, "data": data, "dims": dims, "placed": bool(x.device)}
    return found, {"dim names": names, **data} if own else {"batch size": batch, **data}


def _build_tensordict(cls: Any, entries: dict[str, Any], state: dict[str, Any]) -> Any:
    """A `cls` whose batch size is that of its new entries."""
    batch, names = state["batch"], state["names"]
    if shapes := [tuple(entry.shape) for entry in entries.values()]:
        is_stacked = all(len(s) > state["dims"] and s[1 : len(batch) + 1] == batch for s in shapes)
        names = [None] * is_stacked + names
        while len({shape[: len(names)] for shape in shapes}) > 1:
            names = names[:-1]
        batch = shapes[0][: len(names)]
    devices = [entry.device for entry in entries.values() if state["placed"]]
    options = {"batch_size": batch, "device": devices[0] if devices else None}
    options["names"] = names if any(names) else None
    if dataclasses.is_dataclass(cls):
        return cls(**entries, **state["data"], **options)  # type: ignore[operator]
    result = cls(entries, **options)
    for key, data in state["data"].items():
        result.set_non_tensor(key, data)
    return result
