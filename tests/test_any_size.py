"""One plan serves a range of sizes, and sizes that keep coming get plans of their own."""

import copy
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import envoi
from benchmarks import models
from support.running import Function, assert_matches, export, load

FUSING = pytest.mark.parametrize("device", ["cpu", "cuda"])
ANY = Dim.DYNAMIC
HOT_CALLS = 40


def is_bound(model):
    lines = model._core.describe_last_run().splitlines()
    assert lines
    return all(line.endswith(" for any size") for line in lines)


@pytest.fixture
def kernel_count(tmp_path, monkeypatch):
    """Counts what the cuda device has compiled."""
    monkeypatch.setenv("ENVOI_CACHE_DIR", str(tmp_path))
    return lambda: sum(path.is_file() for path in tmp_path.rglob("*"))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(64, 192), nn.LayerNorm(64)
        self.mix = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64))

    def forward(self, x, mask):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = self.norm(x + attended.transpose(1, 2).flatten(2))
        return self.mix(x).mean(1), x.softmax(1)


def texts(batch, length):
    mask = torch.rand(batch, length) < 0.7
    mask[:, 0] = True
    return torch.randn(batch, length, 64), mask


def network():
    return nn.Sequential(
        nn.Conv2d(3, 64, 5, stride=2, padding=2),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(64, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1, groups=64),
        nn.Conv2d(64, 64, 3, padding=1, groups=16),
        nn.Conv2d(64, 96, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )


def pictures(batch, height, width):
    return (torch.randn(batch, 3, height, width),)


TEXT_SIZES = [(1, 1), (1, 63), (3, 64), (2, 65), (17, 300), (64, 129), (1, 1100), (5, 2)]
PICTURE_SIZES = [(1, 17, 18), (2, 64, 33), (1, 127, 250), (9, 301, 222), (3, 20, 400)]
NETWORKS = {
    "encoder": (Encoder, texts, [{0: ANY, 1: ANY}] * 2, [(3, 20), *TEXT_SIZES]),
    "pictures": (network, pictures, [{0: ANY, 2: ANY, 3: ANY}], [(2, 40, 50), *PICTURE_SIZES]),
}


@FUSING
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NETWORKS)
def test_new_sizes_compile_nothing(name, dtype, device, kernel_count):
    make_module, make_inputs, axes, all_sizes = NETWORKS[name]
    torch.manual_seed(0)
    module = make_module().eval().requires_grad_(False).to(dtype)
    exact = copy.deepcopy(module).double()
    example = models.convert(module, make_inputs(*all_sizes[0]), "cpu", dtype)[1]
    model = load(envoi.export(module, example, dynamic_shapes=axes), device)
    model(*example)
    compiled = kernel_count()
    for sizes in all_sizes[1:]:
        inputs = models.convert(module, make_inputs(*sizes), "cpu", dtype)[1]
        expected = exact(*(x.double() if x.is_floating_point() else x for x in inputs))
        results = model(*inputs)
        for ours, theirs in zip(results, expected, strict=True):
            assert models.relative_error(ours, theirs) < 3 * torch.finfo(dtype).eps + 1e-6, sizes
        assert is_bound(model)
    assert kernel_count() == compiled


@FUSING
def test_every_kernel_for_rows_of_any_length(device, monkeypatch):
    monkeypatch.setenv("ENVOI_CUDA_CHOICES", "8")

    def along_both(x):
        sums = x.sum(0), x.sum(1), x.argmax(0), x.argmax(1), x.cumsum(1)
        return *sums, (x / 4).softmax(1), x.sort(stable=True), x @ x.T

    model = load(export(along_both, torch.ones(5, 6), dynamic=({0: ANY, 1: ANY},)), device)
    shapes = [(1, 1), (3, 16), (700, 17), (9, 129), (2, 600), (40, 2048), (3, 2049), (2, 70001)]
    for shape in [*shapes, (3000, 2)]:
        x = torch.randint(-8, 9, shape).float()
        assert_matches(model(x), along_both(x))
        assert is_bound(model)


@FUSING
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_query_and_any_number_of_keys(device, dtype):
    def inputs(batch, keys):
        return [torch.randn(batch, 2, length, 16).to(dtype) for length in (1, keys, keys)]

    axes = ({0: ANY}, {0: ANY, 2: ANY}, {0: ANY, 2: ANY})
    model = load(export(F.scaled_dot_product_attention, *inputs(2, 9), dynamic=axes), device)
    for sizes in [(1, 1), (1, 600), (2, 5000), (3000, 3)]:
        operands = inputs(*sizes)
        expected = F.scaled_dot_product_attention(*(x.double() for x in operands))
        assert models.relative_error(model(*operands), expected) < 3 * torch.finfo(dtype).eps + 1e-6


def small_program():
    def function(x):
        return (x * x.shape[0]).cumsum(0).sum(1) + torch.arange(x.shape[0]) + x.flip(0).amax(1)

    return function, envoi.export(export(function, torch.ones(3, 4), dynamic=({0: ANY},)))


def call_until_specialized(model, function, x):
    deadline = time.monotonic() + 120
    for count in range(10**9):
        assert_matches(model(x + count % 3), function(x + count % 3))
        if not is_bound(model):
            return
        assert time.monotonic() < deadline


@FUSING
def test_sizes_that_keep_coming_get_a_plan_of_their_own(device):
    function, program = small_program()
    model = load(program, device)
    call_until_specialized(model, function, torch.arange(24.0).view(6, 4))
    for rows in range(7, 400):
        assert_matches(model(torch.ones(rows, 4)), function(torch.ones(rows, 4)))
    assert is_bound(model)
    model(torch.ones(6, 4))
    assert not is_bound(model)


@FUSING
def test_specializing_can_be_turned_off(device, monkeypatch):
    monkeypatch.setenv("ENVOI_SPECIALIZE", "0")
    function, program = small_program()
    model = load(program, device)
    for rows in [6] * HOT_CALLS + [5000, 6]:
        assert_matches(model(torch.ones(rows, 4)), function(torch.ones(rows, 4)))
        assert is_bound(model)
    monkeypatch.setenv("ENVOI_SPECIALIZE", "no")
    with pytest.raises(envoi.DeviceError, match="ENVOI_SPECIALIZE must be 0 or 1, not 'no'"):
        load(program, device)


def test_prepare_takes_shapes_or_arrays_and_runs_nothing(device, kernel_count):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return x + self.total.add_(x.sum(0))

    model = load(envoi.export(Counter(), (torch.ones(3, 4),), dynamic_shapes=[{0: ANY}]), device)
    model.prepare((6, 4))
    model.prepare(x=torch.ones(7, 4))
    compiled, eager = kernel_count(), Counter()
    for rows in (6, 7, 8):
        assert_matches(model(torch.ones(rows, 4)), eager(torch.ones(rows, 4)))
        assert is_bound(model) == (rows == 8 and device != "mlx")
    assert kernel_count() == compiled
    with pytest.raises(envoi.InputError, match=r"input 'x': expected float32\[s0, 4\], got"):
        model.prepare((6, 5))
    with pytest.raises(envoi.InputError, match="input 'x' must be an array or a shape"):
        model.prepare((-1, 4))


@FUSING
def test_slices_of_a_larger_array_share_a_plan(device, kernel_count):
    def function(x):
        return x.flatten().cumsum(0)

    model = load(export(function, torch.ones(3, 4), dynamic=({0: ANY, 1: ANY},)), device)
    grid = torch.arange(400.0).view(20, 20)
    model(grid[:3, :5])
    compiled = kernel_count()
    for x in (grid[:1, :7], grid[2:9, :1], grid, grid[::3, 1:], grid[:1].expand(4, 20)):
        assert_matches(model(x), function(x))
    assert kernel_count() == compiled
    for x in (grid.T, grid[:, ::2], grid.T[:5, :3]):
        assert_matches(model(x), function(x))


@FUSING
def test_sizes_from_data_share_a_plan(device, kernel_count):
    def function(x):
        return x[x > 0].cumsum(0) * 2

    model = load(export(function, torch.ones(50)), device)
    model(torch.arange(50.0) - 30)
    compiled = kernel_count()
    for offset in (48, 1, 20):
        assert_matches(model(torch.arange(50.0) - offset), function(torch.arange(50.0) - offset))
        assert "for any size" in model._core.describe_last_run()
    assert kernel_count() == compiled
    assert model(-torch.ones(50)).shape == (0,)


def test_a_check_of_sizes_fails_only_the_calls_that_break_it(device):
    def function(x):
        return x.view(-1, 4).sum(1)

    program = envoi.export(
        Function(function), (torch.ones(12),), dynamic_shapes=(({0: Dim.AUTO},),)
    )
    model = load(program, device)
    for length in (8, 10, 40, 41, 12):
        x = torch.arange(float(length))
        if length % 4 == 0:
            assert_matches(model(x), function(x))
        else:
            with pytest.raises(envoi.InputError):
                model(x)


@pytest.mark.parametrize("device", ["cuda"])
def test_indices_widen_for_sizes_that_need_it(device):
    model = load(export(lambda x: x.flip(0) + 1, torch.ones(9).byte(), dynamic=({0: ANY},)), device)
    for length in (1000, 2**31 + 5, 77):
        x = torch.randint(255, (length,), dtype=torch.uint8, device="cuda")
        assert torch.equal(model(x), x.flip(0) + 1)


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("ending", ["pass", "del model"])
def test_a_process_may_end_while_kernels_are_being_tuned(device, ending, tmp_path, kernel_count):
    small_program()[1].save(tmp_path / "model.envoi")
    script = (
        "import envoi, numpy, sys\n"
        "model = envoi.load(sys.argv[1], 'cuda')\n"
        f"for _ in range({HOT_CALLS}): model(numpy.ones((6, 4), 'f4'))\n{ending}"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.envoi"], check=True, timeout=120
    )
    assert kernel_count() > 1


@pytest.mark.parametrize("device", ["cuda"])
def test_each_gpu_has_a_name(device):
    function, program = small_program()
    count = torch.cuda.device_count()
    loaded = [envoi.load(program, f"cuda:{index}") for index in range(count)]
    assert [model.device for model in loaded] == ["cuda", *(f"cuda:{i}" for i in range(1, count))]
    for index, model in enumerate(loaded):
        x = torch.arange(20.0).view(5, 4)
        result = model(x.to(f"cuda:{index}"))
        assert result.device == torch.device("cuda", index)
        assert_matches(result.cpu(), function(x))
    with pytest.raises(
        envoi.DeviceError, match=f"there is no GPU {count}: {count} (is|are) visible"
    ):
        envoi.load(program, f"cuda:{count}")


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:one", "cuda:1 ", "cpu:0"])
def test_a_bad_name_of_a_gpu_is_refused(name):
    with pytest.raises(envoi.DeviceError, match="expected auto, cpu, cuda, cuda:N or mlx"):
        envoi.load(small_program()[1], name)
