"""What the user calls each input of a graph. This reads Dynamo's private record of sources."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from specfx.backend.dynamo.current import frame_place, frame_scope, is_outermost_frame
from specfx.ir.graph import inputs_of
from specfx.ir.origin import Origin

_STEP = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)")
_PLUMBING = {"_modules", "_parameters", "_buffers", "__dict__", "__self__", "cell_contents"}
_CALLEES = ("function", "fn", "func")  # as specfx's, torch's and transformers' wrappers call it


def origins_of(captured: GraphModule, inputs: Sequence[Any]) -> list[Origin]:
    """One for each input of Dynamo's graph. Call it while that is being compiled."""
    frame, origins = _Frame(frame_scope()), []
    for node, value in zip(inputs_of(captured.graph), inputs, strict=True):
        source = getattr(node.meta.get("grapharg"), "source", None)
        path = "" if source is None else source.name
        names, modules = frame.read(path)
        origins.append(Origin(names or (node.name,), modules, value))
    return origins


def in_aten_order(graph: Graph, origins: Sequence[Origin]) -> list[Origin]:
    """One for each input of the ATen graph, in which a DTensor has been taken apart."""
    ordered = []
    for node in inputs_of(graph):
        description: Any = node.meta.get("desc")
        while hasattr(description, "base"):
            description = description.base
        known = type(description).__name__ == "PlainAOTInput"
        ordered.append(origins[description.idx] if known else Origin((node.name,), (), None))
    return ordered


def argument_names(function: Any) -> list[str]:
    try:
        formals = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [f.name for f in formals if f.kind in (f.POSITIONAL_ONLY, f.POSITIONAL_OR_KEYWORD)]


class _Frame:
    """Reads paths such as `L['self']._modules['norm']._parameters['weight']`."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope
        # Behind a graph break, a variable named like an argument may hold something else.
        self._place = None if is_outermost_frame() else frame_place()
        local = scope.get("L", {})
        callee = next((name for name in _CALLEES if callable(local.get(name))), None)
        self._positional = argument_names(local[callee]) if callee else []
        if "self" in local and self._positional[:1] == ["self"]:
            del self._positional[0]

    def read(self, path: str) -> tuple[tuple[str, ...], tuple[nn.Module, ...]]:
        # Dynamo wraps some paths in a call, such as the one that makes a tensor of a float.
        start = re.search(r"\b[LG](?=\[)", path)
        if start is None:
            return (), ()
        value, function = self._scope.get(start[0]), None
        words: list[str] = []
        modules: list[nn.Module] = []
        inside = 0  # where the words start that name it within the outermost module
        for key, index, attribute in _STEP.findall(path[start.end() :]):
            if function is not None and index:
                words, function = [function.__code__.co_freevars[int(index)]], None
            elif attribute == "__closure__" and hasattr(value, "__code__"):
                function = value
            elif words == ["args"] and index and int(index) < len(self._positional):
                words = [self._positional[int(index)]]
            elif words == ["kwargs"] or (inspect.ismodule(value) and not modules):
                words = [key or attribute]
            elif (key or index or attribute) not in _PLUMBING:
                words.append(key or index or attribute)
            value = _step(value, key, index, attribute)
            if isinstance(value, nn.Module):
                inside = inside if modules else len(words)
                modules.append(value)
        names = [".".join(words), ".".join(words[inside:])]
        if words and words[0] in (*_CALLEES, "self"):
            names = names[1:] if modules else [".".join(words[1:])]
        if self._place and start[0] == "L" and not modules:
            names = [f"{self._place}.{names[0]}"]
        return tuple(dict.fromkeys(filter(None, names))), tuple(modules)


def _step(value: Any, key: str, index: str, attribute: str) -> Any:
    try:
        return getattr(value, attribute) if attribute else value[int(index) if index else key]
    except (AttributeError, LookupError, TypeError):
        return None
