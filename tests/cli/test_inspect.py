"""`envoi inspect`, on .envoi and .pte files."""

import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.export import Dim

import envoi
from envoi import _core
from support.running import Stateful, export
from support.unlowerable import Unlowerable

HOSTILE = 'a"]; x [label=<<b>&amp;</b>>] \\N\\l\\ */ #include\n\x1b[2J\u202e é'
SHOWN = 'a"]; x [label=<<b>&amp;</b>>] \\N\\l\\ */ #include\\n\\x1b[2J\\u202e é'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def forward(self, x):
        self.calls.add_(1)
        y = nn.functional.linear(x, self.weight).relu()
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    module = Stateful(forward, weight=torch.full((4, 8), 0.375), calls=torch.zeros(()))
    sizes = (({0: Dim("batch", min=2, max=16)},),)
    path = tmp_path_factory.mktemp("inspect") / "model.envoi"
    envoi.export(module, (torch.ones(3, 8),), dynamic_shapes=sizes).save(path)
    return path


def texts_of(svg):
    return [element.text for element in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_the_summary(cli, model):
    report = cli("inspect", model, "--json", "--weights").json
    (method,) = report["methods"]
    assert method["inputs"] == [{"name": "inputs_0", "dtype": "float32", "shape": ["batch", 8]}]
    assert [result["shape"] for result in method["results"]] == [["batch", 4]]
    assert method["state"] == [{"name": "calls", "dtype": "float32", "shape": []}]
    assert method["sizes"][0] == {"name": "batch", "min": 2, "max": 16}
    assert {"matmul": 1, "branch": 1, "sin": 1, "cos": 1}.items() <= method["operators"].items()
    assert {"dtype": "float32", "shape": [4, 8], "bytes": 128} in report["weights"]["each"]
    assert report["weights"]["bytes"] == {"float32": 132}

    text = cli("inspect", model, "--nodes", "--weights").out
    for pattern in (r"batch +at least 2, at most 16", r"float32\[batch, 4\] = matmul", "if_true:"):
        assert re.search(pattern, text)


def test_the_plan_is_the_devices_own(cli, model, device):
    report = cli("inspect", model, "--plan", "--device", device, "--size", "batch=5", "--json").json
    plan = report["methods"][0]["plan"]
    assert (plan["device"], plan["shapes"]) == (device, [[5, 8]])
    (product,) = (kernel for kernel in plan["kernels"] if "matmul" in kernel)
    assert "float32[5, 4]" in product
    assert device != "cpu" or "maximum" in product


def test_the_drawing(cli, model, monkeypatch):
    cli("inspect", model, "--graph", "graph.svg")
    texts = texts_of("graph.svg")
    assert {"forward", "inputs_0", "float32[batch, 8]", "new calls", "result 0"} <= set(texts)
    assert {"matmul", "sin", "cos"} <= {text.split()[-1] for text in texts}
    monkeypatch.setenv("PATH", "")
    assert "Graphviz" in cli("inspect", model, "--graph", "graph.png", status=1).err
    cli("inspect", model, "--graph", "graph.dot")
    assert Path("graph.dot").read_text().startswith("digraph")


def test_check_finds_a_damaged_weight(cli, model):
    assert "intact" in cli("inspect", model, "--check").out
    contents = bytearray(model.read_bytes())
    contents[contents.index(torch.full((32,), 0.375).numpy().tobytes()) + 9] ^= 1
    Path("damaged.envoi").write_bytes(contents)
    cli("inspect", "damaged.envoi")
    assert "damaged" in cli("inspect", "damaged.envoi", "--check", status=1).err


@pytest.mark.parametrize("command", ["inspect", "run", "bench"])
def test_what_is_not_a_model_is_refused(cli, model, command):
    Path("cut.envoi").write_bytes(model.read_bytes()[:200])
    Path("empty.envoi").touch()
    Path("notes.txt").write_text("not a model at all")
    for name in ("cut.envoi", "empty.envoi", "notes.txt", "gone.envoi", "."):
        assert f"'{name}'" in cli(command, name, status=1).err
    assert "envoi export" in cli(command, "model.pt2", status=2).err


@pytest.fixture
def hostile(cli):
    """Every string that a program can hold."""
    graph, writer = _core.Graph(), _core.ProgramWriter()
    x = graph.add("input", [], dtype="bool", shape=[_core.symbol(0)])
    inverted = graph.add("elementwise", [x], op="invert")
    graph.add_output(graph.add("check", [x, inverted], message=HOSTILE))
    symbols, roles = [(HOSTILE, 0, 4)], [("result", 0)]
    writer.add_method(
        HOSTILE,
        graph,
        symbols=symbols,
        input_names=[HOSTILE],
        states=[],
        output_roles=roles,
        call_spec="",
    )
    writer.add_attachment(HOSTILE, b"x")
    writer.finish().save("names.envoi")
    return "names.envoi"


def test_names_stay_plain_text(cli, hostile):
    text = cli("inspect", hostile, "--nodes", "--graph", "graph.svg").out
    assert f"method {SHOWN}\n" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert cli("inspect", hostile, "--json").json["methods"][0]["name"] == HOSTILE

    assert texts_of("graph.svg").count(SHOWN) == 2
    cli("inspect", hostile, "--graph", "graph.dot")
    layout = subprocess.run(["dot", "-Tplain", "graph.dot"], capture_output=True, text=True)
    assert (layout.stderr, len(re.findall("^node ", layout.stdout, re.M))) == ("", 4)

    message = cli("bench", hostile, status=1).err
    assert "\\x1b[2J\\u202e é" in message


@pytest.mark.executorch
def test_a_pte_tells_what_fell_back_and_why(cli):
    torch.export.save(export(Unlowerable(), torch.ones(2, 2, 3, 4)), "split.pt2")
    assert Unlowerable.OPERATOR in cli("export", "split.pt2", status=1).err
    assert Unlowerable.OPERATOR in cli("export", "split.pt2", "-o", "split.pte").err

    flags = ["--plan", "--device", "cpu", "--check", "--graph", "graph.svg"]
    (method,) = cli("inspect", "split.pte", *flags, "--json").json["methods"]
    assert method["executorch_kernels"] == {"aten::convolution_backward.out": 2}
    assert [len(delegate["methods"]) for delegate in method["delegates"]] == [1, 1, 1]
    assert "convolution" in " ".join(method["delegates"][0]["methods"][0]["plan"]["kernels"])
    assert "forward, delegate 2: forward" in texts_of("graph.svg")
    source = Path(Unlowerable.forward.__code__.co_filename).read_text().splitlines()
    for fallback, code in zip(method["fallbacks"], Unlowerable.LINES, strict=True):
        name, line = fallback["source"].split(":")
        assert (name, fallback["operator"]) == ("unlowerable.py", Unlowerable.OPERATOR)
        assert code in source[int(line) - 1]
    text = cli("inspect", "split.pte").out
    assert re.search(r"fell back: aten.convolution_backward.* has no lowering", text)

    contents = Path("split.pte").read_bytes()
    assert str(Path(__file__).parents[1]).encode() not in contents
    Path("cut.pte").write_bytes(contents[:-10])
    assert "truncated" in cli("inspect", "cut.pte", status=1).err
    Path("junk.pte").write_bytes(contents[:8] + b"\xff" * 99)
    assert "damaged" in cli("inspect", "junk.pte", status=1).err
