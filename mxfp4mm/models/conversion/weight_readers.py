"""Which layers a model's own code reads the weights of, as Mamba's does. The source shows every branch."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_WITHOUT_VALUES = {"dtype", "device", "shape", "size", "dim", "ndim", "numel", "is_cuda", "is_meta", "requires_grad"}
_CALLS_WITHOUT_VALUES = ("isinstance", "hasattr", ".type_as", ".to")


def _path(node: ast.expr) -> str:
    """`self.layers[0].proj` is "layers.*.proj", and any variable's `block.proj` is "*.proj"."""
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value)}.{node.attr}".removeprefix(".")
    if isinstance(node, ast.Subscript):
        return f"{_path(node.value)}.*"
    return "" if isinstance(node, ast.Name) and node.id == "self" else "*"


def _reads(method: ast.AST) -> Iterator[str]:
    for user in ast.walk(method):
        asks_for_metadata = isinstance(user, ast.Attribute) and user.attr in _WITHOUT_VALUES
        if asks_for_metadata or (isinstance(user, ast.Call) and ast.unparse(user.func).endswith(_CALLS_WITHOUT_VALUES)):
            continue
        for node in ast.iter_child_nodes(user):
            if isinstance(node, ast.Attribute) and node.attr == "weight" and (path := _path(node.value)).strip("*."):
                yield path


@functools.cache
def weights_read_by(kind: Any) -> frozenset[str]:
    """Wildcard paths to the children whose `.weight` is read by `forward`, or by a method that it calls."""
    paths: set[str] = set()
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            if not callable(function := vars(base).get(name)) or base.__module__.startswith("torch.nn."):
                continue
            try:
                method = ast.parse(textwrap.dedent(inspect.getsource(function)))
            except (OSError, TypeError, SyntaxError):  # Without its source, a read is only slow: see `PackedWeight`.
                continue
            paths.update(_reads(method))
            called = {
                node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute) and not _path(node.value)
            }
            waiting += called - seen
            seen |= called
    return frozenset(paths)
