"""Keeps a model's mutable buffers right on their way through ExecuTorch."""

from collections.abc import Set

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument

from envoi._core import UnsupportedError
from envoi._decompositions import register_decomposition
from envoi._lowering.aliasing import Aliases
from envoi._lowering.overlap import require_separate

TAG = "delegation_tag"


def _take_new(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return new.clone()


# A delegate gets only the buffers that it reads, and this seems to read one that is overwritten.
_overwrite = torch.library.custom_op("envoi::overwrite", _take_new, mutates_args=())
_overwrite.register_fake(_take_new)
register_decomposition(_overwrite, _take_new)


def separate_updates(program: ExportedProgram, shared: Set[str]) -> ExportedProgram:
    """Gives each buffer's new value a node of its own, without which no delegate may keep it."""
    buffers = program.graph_signature.inputs_to_buffers
    aliases = Aliases(program.graph)
    written = [buffers[node.name] for node in aliases.written if node.name in buffers]
    written += program.graph_signature.buffers_to_mutate.values()
    if not (written or (buffers and aliases.needs_functionalizing())):
        return program
    _require_separate_buffers(program, written)
    # This makes the updates outputs, in a copy of the caller's program.
    program = program.run_decompositions({})

    graph, output = program.graph, program.graph.output_node()
    results = list(output.args[0])
    inputs = _buffer_inputs(program)
    for position, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            update = results[position]
            with graph.inserting_before(output):
                if spec.target in shared:
                    operands = (inputs[spec.target], update)
                    clone = graph.call_function(torch.ops.envoi.overwrite.default, operands)
                else:
                    clone = graph.call_function(torch.ops.aten.clone.default, (update,))
            clone.meta["val"] = update.meta["val"].clone()
            results[position], spec.arg = clone, TensorArgument(clone.name)
    output.args = (tuple(results),)
    program.graph_module.recompile()
    return program


def _buffer_inputs(program: ExportedProgram) -> dict[str, torch.fx.Node]:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    buffers = program.graph_signature.inputs_to_buffers
    return {target: nodes[name] for name, target in buffers.items()}


def _require_separate_buffers(program: ExportedProgram, written: list[str]) -> None:
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    placeholders = zip(
        program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    )
    used = {
        spec.target: tensors[spec.target]
        for node, spec in placeholders
        if isinstance(tensors.get(spec.target), torch.Tensor)
        and (node.users or spec.target in written)
    }
    for name in sorted(written):
        require_separate((name, used[name]), (item for item in used.items() if item[0] != name))


def tag_state(program: ExportedProgram) -> None:
    """A mutable buffer that only one delegate call touches becomes that call's own state."""
    signature, output = program.graph_signature, program.graph.output_node()
    inputs = _buffer_inputs(program)
    written: list[torch.fx.Node] = []
    for update, spec in zip(output.args[0], signature.output_specs, strict=True):
        if spec.kind != OutputKind.BUFFER_MUTATION:
            continue
        if update in written:
            raise UnsupportedError(
                f"ExecuTorch would overwrite {update.name} before it copies it to {spec.target}; "
                "lower the model with to_edge_transform_and_lower"
            )
        buffer = inputs[spec.target]
        written.append(buffer)
        users = [*buffer.users, *(user for user in update.users if user is not output), update]
        tags = {user.meta.get(TAG) for user in users}
        is_private = len(tags) == 1 and None not in tags and output.args[0].count(update) == 1
        if is_private and buffer.users and update.op != "placeholder":
            buffer.meta[TAG] = tags.pop()
        else:
            # ExecuTorch keeps it, and would otherwise drop its initial value.
            buffer.meta["et_init_buffer"] = True
