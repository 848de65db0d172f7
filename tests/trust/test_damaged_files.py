"""A file that is damaged, crafted, too new or over a limit is a FormatError that says which."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xxhash

import envoi
from envoi import _core
from support import graphs

SCHEMA = Path(__file__).parents[2] / "schema" / "program.fbs"
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
WEIGHT = np.arange(1, 6, dtype=np.float32)


@pytest.fixture(scope="module")
def whole():
    def build(graph, x):
        return [graph.add("elementwise", [x, graphs.constant(graph, WEIGHT)], op="add")]

    return graphs.program([("float32", [5])], build, attachments={"note": b"text"})._core.to_bytes()


def number_at(file, position):
    return int.from_bytes(file[position : position + 4], "little")


def header_size(file):
    return -(-(4 + number_at(file, 0) + 8) // 64) * 64


def sealed(file):
    """With the checksum that docs/file-format.md describes."""
    covered = bytes(file[: header_size(file) - 8]).ljust(header_size(file) - 8, b"\0")
    checksum = xxhash.xxh3_64_intdigest(covered).to_bytes(8, "little")
    return covered + checksum + bytes(file[header_size(file) :])


def flipped(file, position, bit):
    damaged = bytearray(file)
    damaged[position] ^= 1 << bit
    return bytes(damaged)


def test_every_flipped_bit_of_the_header_is_found_on_loading(whole):
    assert sealed(whole) == whole
    for position in range(header_size(whole)):
        for bit in range(8):
            with pytest.raises(envoi.FormatError):
                _core.Program.from_bytes(flipped(whole, position, bit))


def test_every_flipped_bit_of_the_weights_is_found_on_request(whole):
    _core.Program.from_bytes(whole).check_weights()
    assert b"text" in whole[header_size(whole) :]
    for position in range(header_size(whole), len(whole)):
        for bit in range(8):
            program = _core.Program.from_bytes(flipped(whole, position, bit))
            with pytest.raises(envoi.FormatError, match="weights or attachments"):
                program.check_weights()


@pytest.fixture
def craft(whole, tmp_path):
    """Changes the header as JSON, and gives the file with a right checksum."""

    def flatc(*arguments):
        command = ["flatc", "--size-prefixed", "--strict-json", "--defaults-json", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def craft(change, schema=SCHEMA):
        (tmp_path / "crafted.envoi").write_bytes(whole)
        flatc("--json", "--raw-binary", SCHEMA, "--", "crafted.envoi")
        program = json.loads((tmp_path / "crafted.json").read_text())
        change(program, program["methods"][0])
        (tmp_path / "crafted.json").write_text(json.dumps(program))
        flatc("--binary", schema, "crafted.json")
        return sealed((tmp_path / "crafted.envoi").read_bytes()) + whole[header_size(whole) :]

    return craft


def node(kind, *inputs, **attributes):
    return {"op_type": kind, "op": attributes, "inputs": inputs}


def add_node(method, added):
    method["graphs"][-1]["nodes"].append(added)


def add_size(method, kind, left, right=0):
    method["sizes"].append({"kind": kind, "left": left, "right": right})
    return len(method["sizes"]) - 1


def add_weight(program, shape, **fields):
    program["weights"].append({"dtype": "float32", "shape": shape} | fields)
    return len(program["weights"]) - 1


def branch_graph(if_true, if_false):
    nodes = [
        node("Literal", dtype="boolean"),
        node("Branch", 0, if_true=if_true, if_false=if_false),
    ]
    return {"nodes": nodes, "outputs": []}


def nest_branches(method, depth):
    empty = {"nodes": [], "outputs": []}
    own = method["graphs"].pop()
    method["graphs"] += [empty, empty]
    for level in range(depth - 1):
        method["graphs"] += [branch_graph(2 * level, 2 * level + 1), empty]
    method["graphs"].append(own)
    add_node(method, node("Literal", dtype="boolean"))
    add_node(method, node("Branch", 3, if_true=2 * depth - 2, if_false=2 * depth - 1))


def doubled_size(method, times):
    method["symbols"].append({"name": "n"})
    size = add_size(method, "symbol", 0)
    for _ in range(times):
        size = add_size(method, "add", size, size)
    return size


def repeat_a_long_size(program, method):
    reshape = node("Reshape", 0, shape=[doubled_size(method, 12)] * 32)
    method["graphs"][-1]["nodes"] += [reshape] * 600


def overflow_a_size(program, method):
    large = add_size(method, "literal", 2**32)
    add_size(method, "multiply", large, large)


def test_a_crafted_file_that_breaks_no_rule_runs(craft):
    file = craft(lambda program, method: nest_branches(method, 32))
    model = envoi.load(envoi.Program(_core.Program.from_bytes(file)), "cpu")
    np.testing.assert_array_equal(model(WEIGHT)[0], WEIGHT * 2)


# Each takes the program and its method.
FAULTS = {
    "no format version": lambda p, m: p.update(version=0),
    "no method": lambda p, m: p.update(methods=[]),
    "operand %9 is not an earlier node": lambda p, m: add_node(m, node("Softmax", 9)),
    "operand %3 is not an earlier node": lambda p, m: add_node(m, node("Softmax", 3)),
    "output %9 is not a node": lambda p, m: m["graphs"][-1].update(outputs=[9]),
    "weight 9 does not exist": lambda p, m: add_node(m, node("Constant", weight=9)),
    "size 9 does not exist": lambda p, m: add_node(m, node("Iota", length=9)),
    "size 1 does not exist": lambda p, m: add_size(m, "add", 1, 1),
    "symbol 0 does not exist": lambda p, m: add_size(m, "symbol", 0),
    "state 0 does not exist": lambda p, m: m.update(input_names=[], states=[0]),
    "input 9 does not exist": lambda p, m: m["output_roles"][0].update(kind=1, input=9),
    "graph 0 does not exist or is used twice": lambda p, m: m.update(graphs=[branch_graph(0, 0)]),
    "graph 4294967295 does not exist": lambda p, m: m.update(graphs=[]),
    "has no value yet": lambda p, m: add_node(m, node("Iota", length=doubled_size(m, 1))),
    "unknown enum value 99": lambda p, m: add_node(m, node("Cast", 0, dtype=99)),
    "a size overflows": overflow_a_size,
    "its length overflows": lambda p, m: p.update(weight_bytes=2**64 - 1),
    "truncated": lambda p, m: p.update(weight_bytes=2**40),
    r"\[1\] lies outside the file": lambda p, m: add_weight(p, [1], offset=2**64 - 64),
    r"\[99\] lies outside the file": lambda p, m: add_weight(p, [99]),
    "negative size": lambda p, m: add_weight(p, [-1, -1]),
    "an attachment is not stored": lambda p, m: p["attachments"][0].update(
        data=add_weight(p, [2**30], zeros=True)
    ),
    "not UTF-8 text": lambda p, m: m.update(name="for\0ward"),
    r"limit is 2\^48 elements": lambda p, m: add_weight(p, [0, 2**62, 2**62]),
    "rank 65 is above the limit of 64": lambda p, m: add_node(m, node("Reshape", 0, shape=[
        0, *[add_size(m, "literal", 1)] * 64
    ])),
    "more than 4096 terms": lambda p, m: doubled_size(m, 13),
    "more than 67108864 terms in its sizes": repeat_a_long_size,
    "more than 32 levels": lambda p, m: nest_branches(m, 33),
    "more than 256 methods": lambda p, m: p.update(methods=[m] * 257),
    "more than 65536 symbols": lambda p, m: m.update(symbols=[{"name": ""}] * 65537),
    "more than 1099511627776 bytes of weights and state": lambda p, m: p.update(
        states=[{"name": "", "initial": add_weight(p, [2**30], zeros=True)}] * 257
    ),
}  # fmt: skip


@pytest.mark.parametrize("message", FAULTS)
def test_a_crafted_file(craft, message):
    with pytest.raises(envoi.FormatError, match=message):
        _core.Program.from_bytes(craft(FAULTS[message]))


@pytest.mark.slow
def test_too_many_nodes(craft):
    file = craft(lambda p, m: m["graphs"][-1]["nodes"].extend([node("Literal")] * 2**20))
    with pytest.raises(envoi.FormatError, match="more than 1048576 nodes"):
        _core.Program.from_bytes(file)


def test_state_that_is_larger_than_the_machine_is_refused_before_it_is_written(craft):
    def add_states(program, method):
        machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        half = add_weight(program, [machine_bytes // 8], zeros=True)
        program["states"] = [{"name": "cache", "initial": half}] * 3

    program = envoi.Program(_core.Program.from_bytes(craft(add_states)))
    with pytest.raises(envoi.DeviceError, match="out of memory"):
        envoi.load(program, "cpu")


def test_a_name_that_is_not_utf8(whole):
    with pytest.raises(envoi.FormatError, match="not UTF-8 text"):
        _core.Program.from_bytes(sealed(whole.replace(b"forward", b"for\xffard")))


@pytest.mark.parametrize(
    ("good", "bad"),
    [(b'"index": 0', b'"index": 7'), (b'"tensor"', b'"import"'), (b'{"args"', b'["args"')],
)
def test_a_crafted_call_signature(good, bad):
    stored = (FIXTURES / "convolutions.envoi").read_bytes()
    program = _core.Program.from_bytes(sealed(stored.replace(good, bad)))
    with pytest.raises(envoi.FormatError, match="call signature is damaged"):
        envoi.load(envoi.Program(program), "cpu")


def redirected(file, old, new):
    """The offset that led to the position `old` leads to `new`."""
    position = max(at for at in range(12, old, 4) if at + number_at(file, at) == old)
    return sealed(file[:position] + (new - position).to_bytes(4, "little") + file[position + 4 :])


def test_shared_parts_cannot_multiply_the_work(craft):
    file = craft(lambda p, m: m.update(symbols=[{"name": "L" * 5000}, {"name": "short"}]))
    with pytest.raises(envoi.FormatError, match="overlap"):
        _core.Program.from_bytes(redirected(file, file.index(b"short") - 4, file.index(b"LLL") - 4))


def test_a_list_that_is_not_aligned(craft):
    shape = np.array([1, 0x1234567], "<i8")
    file = craft(lambda p, m: add_weight(p, shape.tolist(), zeros=True))
    start = file.index(shape.tobytes())
    with pytest.raises(envoi.FormatError, match="not aligned"):
        _core.Program.from_bytes(redirected(file, start - 4, start))


def test_a_newer_file_says_so_whatever_else_has_changed(craft, tmp_path):
    schema = tmp_path / "newer.fbs"
    schema.write_text("""
        file_identifier "ENVO";
        file_extension "envoi";
        table Program { version: uint; operators: [string]; }
        root_type Program;
    """)

    def renew(program, method):
        program.clear()
        program.update(version=99, operators=["unknown"])

    file = craft(renew, schema)
    with pytest.raises(envoi.FormatError, match="format 99, from a newer Envoi"):
        _core.Program.from_bytes(file[: 4 + number_at(file, 0)] + b"another kind of checksum")
