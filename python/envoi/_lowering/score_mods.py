"""The graphs of flex_attention's `score_mod` and `mask_mod`, which torch traces for one score."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from envoi._lowering.registry import aten_op
from envoi._lowering.unsupported import Unsupported

aten = torch.ops.aten

_COPIES = (aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy)
_CONSTANTS = {aten.scalar_tensor: 0, aten.full: 1, aten.new_full: 2}


def _packet(node: Any) -> Any:
    is_call = isinstance(node, Node) and node.op == "call_function"
    return getattr(aten_op(node.target), "overloadpacket", None) if is_call else None


def _result(mod: GraphModule) -> Any:
    result = mod.graph.output_node().args[0]
    result = result[0] if isinstance(result, list | tuple) else result
    while _packet(result) in _COPIES:
        result = result.args[0]
    return result


def _inputs(mod: GraphModule) -> list[Node]:
    return list(mod.graph.find_nodes(op="placeholder"))


def _number(argument: Any) -> Any:
    position = _CONSTANTS.get(_packet(argument))
    return argument if position is None else argument.args[position]


def is_identity(score_mod: GraphModule) -> bool:
    return _result(score_mod) is _inputs(score_mod)[0]


def is_unmasked(mask_mod: GraphModule) -> bool:
    result = _result(mask_mod)
    return _packet(result) in (aten.new_ones, aten.ones) or _number(result) is True


def is_causal(mask_mod: GraphModule) -> bool:
    result, (query, key) = _result(mask_mod), _inputs(mask_mod)[2:4]
    forms = [(aten.ge, (query, key)), (aten.le, (key, query))]
    return (_packet(result), result.args) in forms


def is_additive(score_mod: GraphModule) -> bool:
    """Whether it gives the score plus a bias that does not depend on it, or else -inf."""
    score = _inputs(score_mod)[0]
    dependent, additive = {score}, {score}
    for node in score_mod.graph.nodes:
        used = [operand for operand in node.all_input_nodes if operand in dependent]
        if not used:
            continue
        dependent.add(node)
        packet, args = _packet(node), node.args
        if not additive.issuperset(used) or node.kwargs:
            continue
        if packet is aten.where and len(args) == 3:
            keeps_form = all(arm in used or _number(arm) == -torch.inf for arm in args[1:])
        elif packet in (aten.add, aten.sub) and len(args) == 2:
            left, right = (arg in used for arg in args)
            keeps_form = left != right and (left or packet is aten.add)
        else:
            keeps_form = False
        if keeps_form:
            additive.add(node)
    return _result(score_mod) in additive


def drops_scores(score_mod: GraphModule) -> bool:
    """Whether an additive one may replace a score by -inf."""
    choices = (node for node in score_mod.graph.nodes if _packet(node) is aten.where)
    return any(_number(arm) == -torch.inf for node in choices for arm in node.args[1:])


class _Replay(torch.fx.Interpreter):  # type: ignore[misc]
    """torch traced int32 positions and a score of the query's dtype, but eager has wider ones."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        target = aten_op(target)
        return None if target is aten._assert_tensor_metadata.default else target(*args, **kwargs)


def vectorize(
    mod: GraphModule,
    query: torch.Tensor,
    key: torch.Tensor,
    captured: Sequence[Any],
    scores: Literal["all", "zero", "none"],
) -> GraphModule:
    """Traces `mod` under vmap, as eager runs it, to give [batch, heads, queries, keys].

    The tensors are the examples of the user's graph. The result takes the scores if it gets "all"
    of them, then the positions along each of the four axes, and then what `mod` captured.
    """
    shape = (*query.shape[:3], key.shape[2])
    dtype = torch.promote_types(query.dtype, torch.float32)

    def at_one_position(*operands: Any) -> Any:
        zero = [torch.zeros((), dtype=dtype, device=query.device)] if scores == "zero" else []
        result = _Replay(mod).run(*zero, *operands)
        return result[0] if isinstance(result, list | tuple) else result

    function = at_one_position
    for axis in reversed(range(4)):
        positions = [0 if other == axis else None for other in range(4)]
        axes = (*([0] if scores == "all" else []), *positions, *[None] * len(captured))
        function = torch.vmap(function, axes)

    mode = query.fake_mode
    # The model's own Python has run already. What is asked of sizes now only chooses strides.
    with mode, mode.shape_env.suppress_guards(), enable_python_dispatcher(), torch.no_grad():
        leading = [query.new_empty(shape, dtype=dtype)] if scores == "all" else []
        positions = [query.new_empty(size, dtype=torch.int64) for size in shape]
        try:
            traced = make_fx(lambda *inputs: function(*inputs))(*leading, *positions, *captured)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise Unsupported(
                f"torch could not vectorize its score_mod or mask_mod: {reason}"
            ) from error
    # To find a dtype, vmap picks a first row, which an empty batch does not have.
    traced.graph.eliminate_dead_code()
    return traced
