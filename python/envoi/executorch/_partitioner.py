"""Chooses the parts of a model that Envoi runs."""

import functools
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from envoi._core import DeviceError, InputError, UnsupportedError
from envoi._decompositions import REGISTERED
from envoi._lowering.autocast import functionalized, has_autocast
from envoi._lowering.decompose import decompose
from envoi._lowering.inputs import require_distinct_examples
from envoi._lowering.registry import find_handler
from envoi._lowering.size_cases import size_cases
from envoi._lowering.support import UnsupportedNode, why_unsupported
from envoi._lowering.unsupported import Unsupported
from envoi.executorch._assertions import respell_assertions
from envoi.executorch._backend import EnvoiBackend
from envoi.executorch._renaming import rename_operators
from envoi.executorch._shared_buffers import require_delegated
from envoi.executorch._specs import write_specs
from envoi.executorch._state import TAG, separate_updates, tag_state

_DEVICES = ("auto", "cpu", "cuda", "mlx")


class FallbackWarning(UserWarning):
    """Some operators of a model will run on ExecuTorch's CPU kernels instead of on Envoi."""


class EnvoiPartitioner(Partitioner):  # type: ignore[misc]
    """Delegates every operator that Envoi can run.

    `device` is where the .pte will run: "cpu", "cuda", "mlx", or "auto" to choose when it loads.
    `shared_buffers` names the buffers that the methods of one loaded .pte have in common.
    """

    def __init__(self, device: str = "auto", *, shared_buffers: Iterable[str] = ()) -> None:
        super().__init__()
        if device not in _DEVICES:
            raise DeviceError(f"the device must be one of {', '.join(_DEVICES)}, not {device!r}")
        self._device = device
        self._shared_buffers = frozenset(shared_buffers)
        if isinstance(shared_buffers, str) or not all(type(x) is str for x in self._shared_buffers):
            raise InputError("shared_buffers must be a list of the buffers' names")
        #: The nodes left to ExecuTorch so far: each has an `operator`, a `reason` and a `source`.
        self.fallbacks: list[UnsupportedNode] = []

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Writes autocast out, and prepares mutable buffers to become the delegate's own state."""
        require_distinct_examples(exported_program)
        _require_one_graph(exported_program)
        respell_assertions(exported_program)
        if has_autocast(exported_program):
            exported_program = functionalized(exported_program)
        rename_operators(exported_program, _is_refused_by_executorch)
        return separate_updates(exported_program, self._shared_buffers)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        """Every operator that has a handler stays whole, unless the handler refuses a use of it."""
        verdicts: dict[Any, bool] = {}
        for module in ep.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                if verdicts.get(node.target, True) and _can_stay_whole(node):
                    verdicts[node.target] = why_unsupported(node) is None
        return [op for op, supported in verdicts.items() if supported], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tags the nodes that Envoi runs, and warns of those that it leaves to ExecuTorch."""
        fallbacks: list[UnsupportedNode] = []
        groups = _find_groups(exported_program.graph_module, fallbacks)
        tags = {f"envoi{number}": group for number, group in enumerate(groups)}
        for tag, group in tags.items():
            for node in group:
                node.meta[TAG] = tag
        tag_constant_data(exported_program)
        tag_state(exported_program)
        require_delegated(exported_program, self._shared_buffers)
        if fallbacks:
            self.fallbacks += fallbacks
            lines = "".join(dict.fromkeys(f"\n  {fallback}" for fallback in fallbacks))
            message = f"ExecuTorch's CPU kernels will run what Envoi cannot:{lines}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        # One delegate keeps the fallbacks, for `envoi inspect` to tell.
        specs = {
            tag: DelegationSpec(
                EnvoiBackend.__name__,
                write_specs(self._device, [] if number else fallbacks, self._shared_buffers),
            )
            for number, tag in enumerate(tags)
        }
        return PartitionResult(exported_program, specs)


def _require_one_graph(program: ExportedProgram) -> None:
    """For a module that Envoi traced. ExecuTorch takes one graph, and drops checks of size 1."""
    cases = size_cases(program)
    if cases is not None and (len(cases.cases) > 1 or cases.failures):
        raise UnsupportedError(
            f"{cases.describe()} for small sizes, which a .pte cannot hold; "
            "export it with fixed sizes, or to a .envoi file"
        )


def _can_stay_whole(node: Node) -> bool:
    """ExecuTorch keeps only pure operators, and has passes for those that make tensors."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return False
    is_known = op in REGISTERED or find_handler(op) is not None
    if not is_known and not _decomposes_beyond_core_aten(node):
        return False
    arguments = [*op._schema.arguments, *op._schema.returns]
    makes_tensors = all("Tensor" in str(result.type) for result in op._schema.returns)
    return makes_tensors and not any(a.alias_info or a.name == "device" for a in arguments)


def _is_refused_by_executorch(node: Node) -> bool:
    op = node.target
    if (
        not isinstance(op, torch._ops.OpOverload)
        or op.namespace != "aten"
        or not op._schema.returns
    ):
        return False
    is_taken = {torch.Tag.core, torch.Tag.view_copy} & set(op.tags) or op in _decompositions()
    return not is_taken and _can_stay_whole(node) and why_unsupported(node) is None


def _decomposes_beyond_core_aten(node: Node) -> bool:
    """As `fft.fft` does. ExecuTorch would reject the parts before any partitioner saw them."""
    if not node.target._can_decompose():
        return False
    try:
        parts = [part.target for part in decompose(node).module.graph.nodes]
    except Unsupported:
        return False
    operators = (part for part in parts if isinstance(part, torch._ops.OpOverload))
    return any(torch.Tag.core not in op.tags and op not in _decompositions() for op in operators)


@functools.cache
def _decompositions() -> Any:
    return torch.export.default_decompositions()


def _find_groups(module: GraphModule, fallbacks: list[UnsupportedNode]) -> list[list[Node]]:
    """The sets of nodes that become one delegate call each."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    supported: dict[Node, bool] = {}
    groups: list[list[Node]] = []
    for node in calls:
        if node.target is operator.getitem:
            supported[node] = supported.get(node.args[0], False)
        elif node.target is torch.ops.higher_order.executorch_call_delegate:
            supported[node] = False
        else:
            problem = why_unsupported(node)
            supported[node] = problem is None
            bodies = [getattr(module, operand.target) for operand in _bodies(node)]
            if problem and bodies:
                # ExecuTorch runs the branch or the loop, and Envoi what it can of the inside.
                groups += [group for body in bodies for group in _find_groups(body, fallbacks)]
            elif problem:
                fallbacks.append(problem)
    own = [calls] if all(supported.values()) else _acyclic_groups(module, supported)
    useful = [group for group in own if any(map(_gives_tensors, group))]
    return groups + [
        [*group, *(body for node in group for body in _bodies(node))] for group in useful
    ]


def _acyclic_groups(module: GraphModule, supported: Mapping[Node, bool]) -> list[list[Node]]:
    support = create_op_support(lambda _, node: supported.get(node, False))
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    return [list(partition.nodes) for partition in partitioner.propose_partitions()]


def _bodies(node: Node) -> list[Node]:
    owner = node.graph.owning_module
    attributes = (operand for operand in node.all_input_nodes if operand.op == "get_attr")
    return [name for name in attributes if isinstance(getattr(owner, name.target), GraphModule)]


def _gives_tensors(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
