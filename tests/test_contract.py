"""What downstream projects pin: each package's public names, and what it imports.

After a deliberate change, `python tests/test_contract.py` rewrites the listings in tests/api.
"""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
import textwrap
from importlib.metadata import requires
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEEDS = {
    "dist_world": set(),
    "dist_rankzero": {"dist_world"},
    "dist_collectives": {"torch", "dist_world"},
    "dist_autograd": {"torch", "dist_world", "dist_collectives"},
    "dist_launch": {"torch", "dist_world", "cloudpickle", "psutil"},
    "dist_compare": {"torch", "dist_world", "dist_launch"},
}
# Each layer imports only from those before it. A package's other files come last if they are
# public, and first if they are private.
LAYERS = {
    "dist_autograd": ["_graph", "_collectives", "_losses", "_cached", "_checker"],
    "dist_collectives": ["_values", "_transport", "_protocol", "_ops", "_api"],
    "dist_launch": ["_watch", "_join", "_stop", "_run", "_spawn", "_cli", "_pytest"],
}
LAST_DESPITE_PRIVATE_NAMES = {"__init__", "__main__", "_moved", "_pytest_plugin"}


def source_folder(package):
    return ROOT / "packages" / package.replace("_", "-") / "src" / package


def source_files(package):
    return sorted(source_folder(package).rglob("*.py"))


def module_of(package, path):
    return path.relative_to(source_folder(package)).with_suffix("").parts


def signature(function):
    """As written in the source, which does not vary with the version of Python or torch."""
    node = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    node.args.args = [arg for arg in node.args.args if arg.arg != "self"]
    return f"({ast.unparse(node.args)})" + (f" -> {ast.unparse(node.returns)}" * bool(node.returns))


def describe(name, member, package):
    if not str(getattr(member, "__module__", "")).startswith(package):
        yield name
    elif inspect.isclass(member):
        yield f"class {name}({', '.join(base.__name__ for base in member.__bases__)})"
        yield from (
            f"{name}.{field}" for field in inspect.get_annotations(member) if field[0] != "_"
        )
        for attribute, value in sorted(vars(member).items()):
            value = getattr(value, "__func__", value)
            written = (
                inspect.isfunction(value) and package in inspect.unwrap(value).__code__.co_filename
            )
            if written and (attribute[0] != "_" or attribute in ("__init__", "__call__")):
                yield f"{name}.{attribute}{signature(value)}"
            elif isinstance(value, property) and attribute[0] != "_":
                yield f"{name}.{attribute}"
    else:
        yield name + (signature(member) if inspect.isfunction(member) else "")


def public_members(package):
    for path in source_files(package):
        parts = [package, *(part for part in module_of(package, path) if part != "__init__")]
        if not any(part.startswith("_") for part in parts):
            module = importlib.import_module(".".join(parts))
            for name in sorted(getattr(module, "__all__", ())):
                yield f"{module.__name__}.{name}", getattr(module, name)


def listing(package):
    lines = [line for pair in public_members(package) for line in describe(*pair, package)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("package", NEEDS)
def test_the_public_api_is_the_listed_one(package):
    assert listing(package) == (ROOT / "tests/api" / f"{package}.txt").read_text()


@pytest.mark.parametrize("package", NEEDS)
def test_every_function_lists_its_arguments_and_has_an_example(package):
    missing = [
        f"{name}: {entry}"
        for name, function in public_members(package)
        if inspect.isfunction(function)
        for entry in [*inspect.signature(function).parameters, "Examples"]
        if not re.search(rf"^ *\**{entry}:", function.__doc__, re.MULTILINE)
    ]
    assert not missing


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", NEEDS)
def test_imports_keep_to_the_dependency_table(package):
    declared = requires(package.replace("_", "-")) or []
    assert {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in declared} == NEEDS[package]
    for path in source_files(package):
        # typing_extensions is for the type checker only; the wheel check shows that.
        allowed = {*NEEDS[package], *sys.stdlib_module_names, "typing_extensions"}
        if "pytest" in path.name or path.parent.name == "_pytest":
            allowed |= {"pytest", "_pytest"}
        for name in imports(path):
            top, *rest = name.split(".")
            assert top in allowed, f"{path.name} imports {name}"
            if top in NEEDS:
                assert not any(part.startswith("_") for part in rest), f"{path.name}: {name}"


def own_imports(package):
    """For each module of a package, those of the package that it imports, anywhere in its code."""
    files = {module_of(package, path): path for path in source_files(package)}
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                for alias in node.names:
                    candidates = [(*base, alias.name), base, (*base, "__init__")]
                    graph[module].add(next(name for name in candidates if name in files))
    return graph


@pytest.mark.parametrize("package", NEEDS)
def test_no_import_cycle(package):
    graphlib.TopologicalSorter(own_imports(package)).prepare()


@pytest.mark.parametrize("package", LAYERS)
def test_layers_import_one_way(package):
    def level(module):
        if len(module) > 1:
            return LAYERS[package].index(module[0])
        is_private = module[0].startswith("_") and module[0] not in LAST_DESPITE_PRIVATE_NAMES
        return -1 if is_private else len(LAYERS[package])

    for module, imported in own_imports(package).items():
        assert not [other for other in imported if level(other) > level(module)], module


def test_only_a_turn_changes_itself():
    for path in source_files("dist_collectives"):
        assert not re.search(r"\bturn\.\w+(, [\w.]+)* [|+]?= ", path.read_text()), path.name


def test_dist_autograd_has_one_seam():
    for path in source_files("dist_autograd"):
        assert not [name for name in imports(path) if "dist_collectives.lowlevel" in name], path


@pytest.mark.slow
@pytest.mark.versions
def test_importing_dist_autograd_loads_no_more_than_it_needs():
    """Nor does it need the private names of features that the program does not use."""
    program = """
import sys, torch, torch._higher_order_ops.effects as effects, torch.utils.checkpoint as checkpoint

del effects._register_effectful_op, checkpoint._StopRecomputationError
del torch._C._distributed_c10d._resolve_process_group, torch._is_functional_tensor
del torch._C._functorch.is_functorch_wrapped_tensor, torch.nn.modules.batchnorm._BatchNorm
import dist_autograd

dist_autograd.all_gather(torch.ones(2, requires_grad=True)).sum().backward()
loaded = [module.__name__ for name, module in sys.modules.items() if "dist_autograd" in name]
print(*{name.split(".")[1] for name in loaded if name.startswith("dist_autograd.")})
assert dist_autograd.losses.clip_loss and dist_autograd.cached_backward
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (sorted(done.stdout.split()), done.returncode) == (
        ["_collectives", "_graph", "_internals", "_nestings"],
        0,
    ), done.stderr


if __name__ == "__main__":
    for package in NEEDS:
        (ROOT / "tests/api" / f"{package}.txt").write_text(listing(package))
