"""Respells the nodes of `torch._check_tensor_all`, which ExecuTorch would refuse."""

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

aten = torch.ops.aten

_EQUALS = {
    aten._is_all_true.default: aten.all.default,
    aten._is_any_true.default: aten.any.default,
}


def _read_as_integer(item: Node) -> None:
    """torch reads a bool and makes 0 or 1 of it with `sym_ite`, which no .pte can hold."""
    (number,) = item.users
    with item.graph.inserting_before(item):
        cast = item.graph.call_function(aten._to_copy.default, item.args, {"dtype": torch.int64})
    cast.meta = {**item.args[0].meta, "val": item.args[0].meta["val"].to(torch.int64)}
    item.args, item.meta["val"] = (cast,), number.meta["val"]
    item.meta["unbacked_bindings"] = dict.fromkeys(item.meta.get("unbacked_bindings", ()), ())
    number.replace_all_uses_with(item)
    item.graph.erase_node(number)


def respell_assertions(program: ExportedProgram) -> None:
    """It changes the program in place, to one that computes the same."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in [node for node in module.graph.nodes if node.target in _EQUALS]:
            with module.graph.inserting_before(node):
                equal = module.graph.call_function(_EQUALS[node.target], node.args)
            node.replace_all_uses_with(equal, propagate_meta=True)
            module.graph.erase_node(node)
            # The program's signature knows a result by its name.
            equal.name = node.name
            for item in list(equal.users):
                if [(use.target, use.args[1:]) for use in item.users] == [(torch.sym_ite, (1, 0))]:
                    _read_as_integer(item)
            module.recompile()
