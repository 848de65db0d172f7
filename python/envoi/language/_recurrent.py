"""Stands in for the functions that transformers lets a library of kernels replace.

Their own forms loop over tokens or chunks, and so cannot be traced for any length.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from envoi._lowering.patching import intercepting
from envoi.language._memory import RECURRENT_STATE, Layer

#: Of the norm that the delta rule applies to its queries and keys.
_EPSILON = 1e-6


@torch.library.custom_op("envoi::recurrence", mutates_args=())  # type: ignore[untyped-decorator]
def recurrence(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    is_delta: bool,
) -> torch.Tensor:
    """Recurrence of src/ir/ops.h, so that PyTorch can trace and run it."""
    repeats = values.shape[1] // keys.shape[1]
    queries, keys = (x.repeat_interleave(repeats, 1).mT[..., None] for x in (queries, keys))
    results, state = [], state[0]
    for token, value in enumerate(values):
        state = state * decay[token]
        recalled = (state * keys[token]).sum(0) if is_delta else 0
        state = state + keys[token] * (value - recalled) * beta[token, :, None]
        results.append((state * queries[token]).sum(0))
    return torch.cat([torch.stack(results), state])


@recurrence.register_fake  # type: ignore[untyped-decorator]
def _(queries: Any, keys: Any, values: Any, *rest: Any) -> torch.Tensor:
    return values.new_empty(values.shape[0] + keys.shape[2], *values.shape[1:])


def _recur(layer: Layer, *operands: torch.Tensor, is_delta: bool) -> torch.Tensor:
    """Takes the operands of `recurrence` but for the state, and gives the tokens' results."""
    _, keys, values, *_ = wide = [operand.float() for operand in operands]
    shape = (keys.shape[2], *values.shape[1:])
    rows = layer.advance(RECURRENT_STATE, shape, lambda x: recurrence(*wide, x[None], is_delta))
    return rows.narrow(0, 0, values.shape[0])


def _short_convolution(
    conv1d: Any,
    hidden_states: torch.Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **unused: Any,
) -> torch.Tensor:
    """A depthwise convolution of [1, channels, tokens] that sees only earlier tokens."""
    rows, taps = hidden_states[0].T, conv1d.weight[:, 0].T.float()
    earlier = (taps.shape[0] - 1) * dilation
    if earlier > 0:
        name, shape = f"history{state_idx}", (earlier, rows.shape[1])
        new = rows.to(cache.layers[layer_idx].memory.dtype)
        rows = cache.layers[layer_idx].advance(name, shape, lambda old: torch.cat([old, new]))
    places = torch.arange(hidden_states.shape[2])[:, None] + torch.arange(len(taps)) * dilation
    windows = functional.embedding(places, rows)
    result = (windows.float() * taps).sum(1)
    result = (result if conv1d.bias is None else result + conv1d.bias).to(hidden_states.dtype)
    return (result if activation is None else ACT2FN[activation](result)).T[None]


def _gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: Layer,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[torch.Tensor, Layer]:
    """`g` is the logarithm of the decay of each head, or of each element of its keys."""
    size = key.shape[-1]
    queries, keys = query[0].float(), key[0].float()
    if use_qk_l2norm_in_kernel:
        normalized = (functional.rms_norm(x, [size], eps=_EPSILON / size) for x in (queries, keys))
        queries, keys = (x * size**-0.5 for x in normalized)
    decay = g[0].float().exp()
    decay = decay[:, None, :, None] if decay.ndim == 2 else decay.mT[..., None]
    operands = (queries * size**-0.5, keys, value[0], decay, beta[0])
    return _recur(initial_state, *operands, is_delta=True)[None].to(query.dtype), initial_state


def _mamba2_scan(
    module: Any,
    hidden_states: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    time_step: torch.Tensor,
    cache: Any,
    **unused: Any,
) -> torch.Tensor:
    step = functional.softplus(time_step[0] + module.dt_bias.to(time_step.dtype))
    step = step.clamp(*module.time_step_limit).float()
    decay = (step * -module.A_log.float().exp()).exp()[:, None, :, None]
    values = hidden_states[0].unflatten(1, (module.num_heads, -1)).float()
    queries, keys = (x[0].unflatten(1, (module.n_groups, -1)) for x in (queries, keys))
    layer = cache.layers[module.layer_idx]
    result = _recur(layer, queries, keys, values, decay, step, is_delta=False)
    return (result + values * module.D[:, None]).flatten(1)[None]


def _mamba_scan(
    module: Any,
    hidden_states: torch.Tensor,
    time_step: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    gate: torch.Tensor,
    cache: Any,
    **unused: Any,
) -> torch.Tensor:
    """The channels are one head, in which each element of the state has its own decay."""
    values, step = hidden_states[0].T.float(), time_step[0].T.float()
    step = functional.softplus(step if module.dt_proj.bias is None else step + module.dt_proj.bias)
    decay = (step[:, None] * -module.A_log.float().exp().T).exp()[:, :, None]
    operands = (queries[0, :, None], keys[0, :, None], (step * values)[:, None], decay)
    beta = torch.ones_like(values[:, :1])
    result = _recur(cache.layers[module.layer_idx], *operands, beta, is_delta=False)[:, 0]
    result = (result + values * module.D) * functional.silu(gate[0].T)
    return result.to(hidden_states.dtype).T[None]


#: By the name that the function has in the file of every model that uses it.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _short_convolution,
    "chunk_kimi_delta_attention": _gated_delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba_scan_forward": _mamba_scan,
    "recurrent_kimi_delta_attention": _gated_delta_rule,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "torch_recurrent_gated_delta_rule": _gated_delta_rule,
}


def _call_instead(stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, *args, **kwargs: stand_in(*args, **kwargs)


@contextlib.contextmanager
def traceable_recurrences(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, on this thread, the model must run with a `Cache`."""
    classes = {base for layer in model.modules() for base in type(layer).__mro__}
    files = {sys.modules[name] for name in {x.__module__ for x in classes} & sys.modules.keys()}
    with contextlib.ExitStack() as stack:
        for file in files:
            for name in _STAND_INS.keys() & vars(file).keys():
                stack.enter_context(intercepting(file, name, _call_instead(_STAND_INS[name])))
        yield
