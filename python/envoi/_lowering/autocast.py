"""Turns a program's autocast blocks into the casts that eager PyTorch makes in them."""

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from envoi._lowering.trace_errors import without_dumps

_DEVICE_TYPES = ("cpu", "cuda")

#: For each type of device on which autocast is enabled, the dtype that it casts to.
Settings = dict[str, torch.dtype]


def current_settings() -> Settings:
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


@contextlib.contextmanager
def autocasting(settings: Settings) -> Iterator[None]:
    """Autocast is off on the devices that the settings leave out."""
    with contextlib.ExitStack() as stack:
        for device in {*current_settings(), *settings}:
            stack.enter_context(
                torch.autocast(device, settings.get(device), device in settings, False)
            )
        yield


def has_autocast(program: ExportedProgram) -> bool:
    return any(settings for _, settings in _calls(program.graph_module, {}))


def functionalized(program: ExportedProgram, around: Settings | None = None) -> ExportedProgram:
    """`around` is the autocast under which the whole program was traced.

    torch keeps a composite such as einsum whole, and would so lose the casts of its parts.
    """
    around = around or {}
    if around or has_autocast(program):
        # The caller's graph stays as it is. The weights are not a part of it.
        program = copy.copy(program)
        program._graph_module = copy.deepcopy(program.graph_module)
        for node, settings in list(_calls(program.graph_module, around)):
            if settings and (parts := _parts_with_casts(node, settings)) is not None:
                _replace(node, parts)
    with autocasting(around):
        return program.run_decompositions({})


def _calls(module: GraphModule, settings: Settings) -> Iterator[tuple[Node, Settings]]:
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            yield node, settings
            continue
        inner = settings
        if getattr(node.target, "__name__", None) == "wrap_with_autocast":
            device, dtype, is_enabled = node.args[:3]
            inner = {other: settings[other] for other in settings if other != device}
            if is_enabled:
                inner[device] = dtype or settings.get(device) or torch.get_autocast_dtype(device)
        for operand in node.all_input_nodes:
            body = operator.attrgetter(operand.target)(module) if operand.op == "get_attr" else None
            if isinstance(body, GraphModule):
                yield from _calls(body, inner)


class _CastCounter(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += op is torch.ops.aten._to_copy.default
        return op(*args, **(kwargs or {}))


def _parts_with_casts(node: Node, settings: Settings) -> GraphModule | None:
    """None unless autocast passes the operator by, but not all that eager PyTorch makes it of."""
    op, operands = node.target, node.all_input_nodes
    gives_views = any(result.alias_info for result in op._schema.returns)
    if gives_views or not op._can_decompose() or all(_has_rule(op, device) for device in settings):
        return None
    mode = detect_fake_mode([operand.meta["val"] for operand in operands])
    if mode is None:
        return None

    def run(*examples: Any) -> Any:
        args, kwargs = map_arg(
            (node.args, node.kwargs), dict(zip(operands, examples, strict=True)).get
        )
        result = op(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    def count_casts(settings: Settings) -> int | None:
        try:
            with autocasting(settings), without_dumps(), _CastCounter() as counter:
                run(*examples)
        except RuntimeError:
            # Its operands have dtypes that agree only once they are cast.
            return None
        return int(counter.count)

    with (
        # In inference mode, a composite would reach the tracer whole.
        torch.inference_mode(False),
        torch.no_grad(),
        enable_python_dispatcher(),
        mode,
        contextlib.ExitStack() as stack,
    ):
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        examples = [_like(operand.meta["val"]) for operand in operands]
        if count_casts(settings) in (None, count_casts({})):
            return None
        with autocasting(settings):
            return make_fx(run)(*examples)


def _like(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    return torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=example.device
    )


def _replace(node: Node, parts: GraphModule) -> None:
    """The nodes that gave tensors stay, as aliases, since a program knows its results by name."""
    graph = node.graph
    copies = dict(zip(parts.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        results = graph.graph_copy(parts.graph, copies)
    if isinstance(results, Node):
        sources = {node: results}
    else:
        sources = {user: results[user.args[1]] for user in node.users}
    for old, new in sources.items():
        old.target, old.args, old.kwargs = torch.ops.aten.alias.default, (new,), {}
    if node not in sources:
        graph.erase_node(node)
    graph.owning_module.recompile()


def _has_rule(op: torch._ops.OpOverload, device: str) -> bool:
    key = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.get(device)
    return key is not None and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
