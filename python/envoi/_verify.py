"""Compares a model on Envoi with PyTorch, and finds the first node at which they part."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.fx import Graph, GraphModule, Node

from envoi import _arrays
from envoi._comparison import Difference, compare
from envoi._export import export
from envoi._lowering.flat import flat_program
from envoi._lowering.support import describe
from envoi._model import Model
from envoi._program import Program

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
#: How many arguments of each kind of block come before its body.
_SETTINGS = {torch.ops.higher_order.wrap_with_set_grad_enabled: 1, _AUTOCAST: 4}


@dataclass(frozen=True)
class Divergence:
    """A node whose operands agree, within the tolerance, and whose result does not."""

    node: str
    operator: str
    module: str | None
    source: str | None
    difference: Difference
    #: PyTorch too gives Envoi's result when it is given Envoi's operands.
    magnifies: bool


def _inline_blocks(module: GraphModule) -> None:
    """Opens `no_grad` and `autocast` blocks. torch would too, but would forget their lines."""
    graph = module.graph
    while block := next((node for node in graph.nodes if node.target in _SETTINGS), None):
        count = _SETTINGS[block.target]
        settings, (reference, *operands) = block.args[:count], block.args[count:]
        body = getattr(module, reference.target)
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        for inner in body.graph.find_nodes(op="get_attr"):
            with graph.inserting_before(block):
                name = f"{reference.target}_{inner.target}"
                setattr(module, name, getattr(body, inner.target))
                copies[inner] = graph.get_attr(name)
        with graph.inserting_before(block):
            if block.target is _AUTOCAST:
                mode = graph.call_function(torch.amp._enter_autocast, settings)
            results = graph.graph_copy(body.graph, copies)
            if block.target is _AUTOCAST:
                graph.call_function(torch.amp._exit_autocast, (mode,))
        # The users stay, since the program's signature may name them.
        for user in list(block.users):
            user.update_arg(0, results)
        graph.erase_node(block)
    module.recompile()


class _Eager(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a program's graph in PyTorch, on state of its own. Some nodes' values may be given."""

    def __init__(self, program: ExportedProgram, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._signature = program.graph_signature
        self._given = given or {}
        self._stored = {**program.state_dict, **program.constants}

    def run_node(self, node: Node) -> Any:
        return self._given[node.name] if node.name in self._given else super().run_node(node)

    def call(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The results, and then the inputs that the model changes. The graph is functional."""
        remaining, operands = iter(inputs), []
        for spec in self._signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                operands.append(spec.arg.value)
            elif spec.kind != InputKind.USER_INPUT:
                operands.append(self._stored[spec.target])
            else:
                tensor = next(remaining)
                is_tensor = isinstance(spec.arg, TensorArgument)
                operands.append(tensor if is_tensor else tensor.item())
        with torch.no_grad():
            outputs = self.run(*operands, enable_io_processing=False)

        results: dict[str, torch.Tensor] = {}
        changed = {}
        for value, spec in zip(outputs, self._signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                changed[f"input {spec.target}"] = value
            elif spec.kind != OutputKind.USER_OUTPUT:
                self._stored[spec.target] = value
            elif not isinstance(spec.arg, ConstantArgument):
                wide = np.asarray(value) if isinstance(value, float) else value
                results[f"result {len(results)}"] = torch.as_tensor(wide)
        return results | changed


class Verifier:
    """`load` puts a program on the device under test. `inputs` are flat, without the constants.

    It rewrites the graph of `exported`, which is of no use afterwards.
    """

    def __init__(
        self,
        exported: ExportedProgram,
        inputs: Sequence[torch.Tensor],
        load: Callable[[Program], Model],
        tolerance: float,
    ) -> None:
        _inline_blocks(exported.graph_module)
        # In this form each value has a node of its own.
        self._functional = exported.run_decompositions({})
        self._inputs = inputs
        self._load = load
        self._tolerance = tolerance
        calls = [node for node in self._functional.graph.nodes if node.op == "call_function"]
        self._steps = [node for node in calls if node.target is not operator.getitem]

    @property
    def search_length(self) -> int:
        """At most how many programs `locate` runs."""
        return len(self._steps).bit_length() + 1

    def compare(self, model: Model) -> dict[str, Difference]:
        """`model` is the whole program. One with state is called twice, to see what it kept."""
        eager = _Eager(self._functional)
        has_state = bool(self._functional.graph_signature.buffers_to_mutate)
        differences = {}
        for suffix in ("", ", second call")[: 1 + has_state]:
            # Envoi goes first, since it says clearly what is wrong with an input.
            actual = self._run(model)
            for name, expected in eager.call(self._inputs).items():
                differences[name + suffix] = compare(actual[name], expected)
        return differences

    def locate(self, advance: Callable[[], object]) -> Divergence | None:
        """Bisects on where the graph is cut off. None if the cut graphs all agree.

        Making every value a result would be quicker, but would undo the fusion under test.
        """
        good, bad = 0, len(self._steps)
        at_good: dict[str, torch.Tensor] = {}
        at_bad = self._run_cut(bad)
        if self._first_difference(bad, at_bad) is None:
            return None
        while bad - good > 1:
            advance()
            middle = (good + bad) // 2
            values = self._run_cut(middle)
            if self._first_difference(middle, values) is None:
                good, at_good = middle, values
            else:
                bad, at_bad = middle, values

        node = self._steps[good]
        difference = self._first_difference(bad, at_bad)
        if difference is None:
            # It differed before, so the model draws random numbers and these happened to agree.
            return None
        place = describe(node, "")
        modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
        module = modules[-1] if modules else None
        magnifies = self._first_difference(bad, at_bad, given=at_good) is None
        return Divergence(node.name, place.operator, module, place.source, difference, magnifies)

    def _run(self, model: Model) -> dict[str, torch.Tensor]:
        inputs = [tensor.clone() for tensor in self._inputs]
        results = _arrays.run(model._core, model._parameters, inputs)
        named = zip(model._parameters, inputs, strict=True)
        return {f"result {position}": result for position, result in enumerate(results)} | {
            f"input {parameter.name}": tensor for parameter, tensor in named
        }

    def _cut(self, length: int) -> ExportedProgram:
        """The first steps. Their results are the tensors that the later steps need."""
        steps, graph, copies = set(self._steps[:length]), Graph(), dict[Node, Node]()
        for node in self._functional.graph.nodes:
            is_part = node.target is operator.getitem and node.args[0] in copies
            if node.op in ("placeholder", "get_attr") or node in steps or is_part:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].name = node.name
        graph.output(
            tuple(
                copy
                for node, copy in copies.items()
                if node.op == "call_function"
                and isinstance(node.meta.get("val"), torch.Tensor)
                and any(user not in copies for user in node.users)
            )
        )
        return flat_program(self._functional.graph_module, graph, self._functional)

    def _run_cut(self, length: int) -> dict[str, torch.Tensor]:
        """Envoi's value of each node that is still needed there, by the node's name."""
        cut = self._cut(length)
        names = [spec.arg.name for spec in cut.graph_signature.output_specs]
        values = self._run(self._load(export(cut))).values() if names else ()
        return dict(zip(names, values, strict=False))

    def _first_difference(
        self,
        length: int,
        actual: Mapping[str, torch.Tensor],
        given: Mapping[str, torch.Tensor] | None = None,
    ) -> Difference | None:
        expected = _Eager(self._cut(length), given).call(self._inputs)
        differences = map(compare, actual.values(), expected.values())
        return next((found for found in differences if found.exceeds(self._tolerance)), None)
