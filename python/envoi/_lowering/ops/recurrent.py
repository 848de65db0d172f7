"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from envoi._lowering.ops.control_flow import scan_rows
from envoi._lowering.ops.matmul import affine
from envoi._lowering.registry import Site, lowers
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Value, concat, stack

# From the projections of the input and of the hidden state, and the state, to the next state.
Cell = Callable[[Value, Value, Sequence[Value]], list[Value]]

# Up to this many steps are written out, which lets a device run them as one plan.
_MAX_UNROLLED_STEPS = 48


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [x.slice(x.rank - 1, gate * width, width) for gate in range(count)]


def _lstm(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    admit, forget, candidate, emit = _gates(from_input + from_hidden, 4)
    cell = forget.apply("sigmoid") * state[1] + admit.apply("sigmoid") * candidate.apply("tanh")
    return [emit.apply("sigmoid") * cell.apply("tanh"), cell]


def _gru(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    inputs, hiddens = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = ((inputs[gate] + hiddens[gate]).apply("sigmoid") for gate in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).apply("tanh")
    return [(state[0] - candidate) * update + candidate]


def _run_layer(
    cell: Cell, x: Value, state: list[Value], weights: dict[str, Value]
) -> tuple[Value, list[Value]]:
    """One direction of one layer over x [steps, batch, features]."""
    projected = affine(x, weights["input"], weights.get("input bias"))
    fixed = [weights["hidden"], weights.get("hidden bias"), weights.get("projection")]

    def step(builder: Builder, operands: list[Any]) -> list[Value]:
        *before, from_input, hidden_weight, hidden_bias, projection = operands
        after = cell(from_input, affine(before[0], hidden_weight, hidden_bias), before)
        if projection is not None:
            after[0] = affine(after[0], projection, None)
        return [*after, after[0]]

    steps = x.shape[0]
    if not isinstance(steps, int) or steps > _MAX_UNROLLED_STEPS:
        *state, outputs = scan_rows(x.builder, step, state, [projected], fixed)
        return outputs, state
    rows = []
    for position in range(steps):
        *state, row = step(x.builder, [*state, projected.pick(0, position), *fixed])
        rows.append(row)
    return stack(rows, 0), state


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda inputs, hiddens, _: [(inputs + hiddens).apply("tanh")],
    "rnn_relu": lambda inputs, hiddens, _: [(inputs + hiddens).maximum(0)],
}


@lowers("envoi::recurrent")
def recurrent(
    site: Site,
    x: Value,
    hx: Sequence[Value],
    params: Sequence[Value],
    cell: str,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    directions = 2 if bidirectional else 1
    roles = ["input", "hidden", *(["input bias", "hidden bias"] * has_biases), "projection"]
    per_layer = len(params) // (num_layers * directions)
    x, finals = x.move(1, 0) if batch_first else x, []
    if not isinstance(x.shape[0], int):
        has_steps = site.builder.lift(x.shape[0], torch.int64) > 0
        site.builder.require(has_steps, "a recurrent layer needs a sequence of at least one step")
    for layer in range(num_layers):
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            own = params[index * per_layer : (index + 1) * per_layer]
            state = [part.pick(0, index) for part in hx]
            weights = dict(zip(roles, own, strict=False))
            output, final = _run_layer(CELLS[cell], x.flip(0) if backwards else x, state, weights)
            outputs.append(output.flip(0) if backwards else output)
            finals.append(final)
        x = concat(outputs, 2)
    return [
        x.move(0, 1) if batch_first else x,
        *(stack(parts, 0) for parts in zip(*finals, strict=True)),
    ]


def _register(name: str, cell: Cell) -> None:
    @lowers(f"{name}.input")
    def layers(
        site: Site,
        x: Value,
        hx: Value | Sequence[Value],
        params: Sequence[Value],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Value]:
        if train and dropout != 0:
            raise Unsupported("dropout between layers is not supported; call eval() on the model")
        state = [hx] if isinstance(hx, Value) else hx
        settings = (has_biases, num_layers, bidirectional, batch_first)
        return recurrent(site, x, state, params, name, *settings)

    @lowers(f"{name}_cell")
    def one_step(
        site: Site,
        x: Value,
        hx: Value | Sequence[Value],
        w_ih: Value,
        w_hh: Value,
        b_ih: Value | None,
        b_hh: Value | None,
    ) -> Value | list[Value]:
        state = [hx] if isinstance(hx, Value) else hx
        after = cell(affine(x, w_ih, b_ih), affine(state[0], w_hh, b_hh), state)
        return after[0] if isinstance(hx, Value) else after


for _name, _cell in CELLS.items():
    _register(_name, _cell)


@lowers("envoi::recurrence")
def recurrence(
    site: Site,
    queries: Value,
    keys: Value,
    values: Value,
    decay: Value,
    beta: Value,
    state: Value,
    is_delta: bool,
) -> Value:
    return queries.then("recurrence", keys, values, decay, beta, state, is_delta=is_delta)
