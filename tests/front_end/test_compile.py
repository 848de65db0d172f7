"""torch.compile(model, backend="envoi"), against eager PyTorch."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import flex_attention

import envoi
from envoi import _compile
from support.running import assert_matches
from support.unlowerable import Unlowerable


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Those that the backend has loaded."""
    loaded = []

    def load(*arguments, load=_compile.load, **options):
        loaded.append(load(*arguments, **options))
        return loaded[-1]

    monkeypatch.setattr(_compile, "load", load)
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield loaded


def compiled(function, **options):
    return torch.compile(function, backend="envoi", **options)


def network():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)]
    return nn.Sequential(*layers).eval()


def test_a_network_runs_on_the_device_asked_for(models, device):
    module, x = network(), torch.randn(2, 3, 4, 4)
    assert_matches(compiled(module, options={"device": device})(x), module(x))
    (model,) = models
    assert model.device == device
    assert "convolution" in model._core.describe_last_run()


def test_parameters_are_constants_of_each_instance(models):
    modules, x = [network(), network()], torch.randn(2, 3, 4, 4)
    with torch.inference_mode():
        for module in modules * 3:
            assert_matches(compiled(module)(x), module(x))
    assert [len(model._parameters) for model in models] == [1, 1]


def train(module):
    module.train()(torch.randn(2, 3, 4, 4) + 3)
    module.eval()


def take_a_fused_step(module):
    module[0].weight.grad = torch.randn(4, 3, 3, 3)
    torch.optim.Adam([module[0].weight], lr=0.5, fused=True).step()


def take_a_step(module):
    module[0].weight.grad = torch.randn(4, 3, 3, 3)
    torch.optim.SGD([module[0].weight], lr=0.5, foreach=True).step()


def share_the_memory_of_the_old_parameter(module):
    module[4].bias = nn.Parameter(module[4].bias.data)
    module[4].bias.add_(1)


CHANGES = {
    "in_place": lambda module: module[0].weight.mul_(2),
    "through_a_view": lambda module: module[4].weight.detach()[0].add_(1),
    "new_data": lambda module: setattr(module[4].weight, "data", torch.randn(2, 16)),
    "new_parameter": lambda module: setattr(module[4], "bias", nn.Parameter(torch.randn(2))),
    "checkpoint": lambda module: module.load_state_dict(network().state_dict()),
    "same_memory": share_the_memory_of_the_old_parameter,
    "assigned": lambda module: module.load_state_dict(network().state_dict(), assign=True),
    "training": train,
    "optimizer": take_a_step,
    "fused_optimizer": take_a_fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_and_soon_costs_no_compiling(models, change):
    module, x = network(), torch.randn(2, 3, 4, 4)
    fast = compiled(module)
    for _ in range(5):
        with torch.inference_mode():
            assert_matches(fast(x), module(x))
        CHANGES[change](module)
    assert len(models) == 3
    is_constant_left = len(models[-1]._parameters) < 9
    assert is_constant_left == (change not in ("checkpoint", "assigned"))


def by_hand(norm, x):
    return x - norm.running_mean[:, None]


def call(norm, x):
    return norm(x)


@pytest.mark.parametrize(
    ("layer", "function"), [(nn.BatchNorm1d, by_hand), (nn.InstanceNorm1d, call)]
)
def test_training_shows_however_the_statistics_are_read(layer, function):
    norm, x = layer(3, track_running_stats=True).eval(), torch.randn(2, 3, 4) + 5
    fast = compiled(function)
    for _ in range(2):
        assert_matches(fast(norm, x), function(norm, x))
        norm.train()(x)
        norm.eval()


def test_statistics_without_a_counter_stay_inputs():
    mean, variance = nn.Parameter(torch.zeros(3), False), nn.Parameter(torch.ones(3), False)

    def normalize(x, training=False):
        return nn.functional.batch_norm(x, mean, variance, training=training)

    fast, x = compiled(normalize), torch.randn(4, 3) + 5
    for _ in range(2):
        assert_matches(fast(x), normalize(x))
        normalize(x, training=True)


def test_old_values_cause_no_error():
    module = nn.Module()
    module.register_buffer("rows", torch.tensor([0, 4]))
    fast, x = compiled(lambda x: x[module.rows], dynamic=True), torch.randn(5)
    assert_matches(fast(x), x[[0, 4]])
    with pytest.raises(envoi.InputError, match="out of"):
        fast(x[:3].clone())
    module.rows[1] = 2
    assert_matches(fast(x[:3].clone()), x[[0, 2]])


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, 0.0, -1e30]))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x * self.weight).clone()

    def read(self, x):
        return x + self.total


def test_a_buffer_that_one_graph_writes_shows_in_another(models):
    module, twin, x = Accumulator(), Accumulator(), torch.randn(3)
    write, read = compiled(module), compiled(module.read)
    for _ in range(4):
        with torch.inference_mode():
            assert_matches([write(x), read(x)], [twin(x), twin.read(x)])
    # The graph that writes has the weight as a constant, and is loaded once.
    assert [len(model._parameters) for model in models] == [2, 1, 1, 2]


def test_changes_show_with_dynamic_sizes_and_without_guards_on_modules(models):
    module = nn.Linear(3, 2)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    fast = compiled(module, dynamic=True, options=options)
    for _ in range(2):
        for rows in (5, 7):
            x = torch.randn(rows, 3)
            assert_matches(fast(x), module(x))
        module.weight.neg_()
    assert len(models) == 2


def test_inference_tensors_and_the_option_leave_parameters_inputs(models):
    x = torch.randn(2, 3, 4, 4)
    with torch.inference_mode():
        module = network()
        for _ in range(2):
            assert_matches(compiled(module)(x), module(x))
            module[0].weight.mul_(2)
    module = network()
    fast = compiled(module, options={"freeze": False})
    for _ in range(2):
        assert_matches(fast(x), module(x))
        module[4].weight.data.add_(1)
        module[1].running_var.numpy().fill(3)
    assert len(models) == 2


def test_a_dropped_module_frees_its_weights(models):
    module, x = network(), torch.randn(2, 3, 4, 4)
    compiled(module)(x)
    compiled(other := network())(x)
    memory = StorageWeakRef(other[4].weight.untyped_storage())
    packed = weakref.ref(models.pop())
    del other
    gc.collect()
    assert memory.expired()
    assert packed() is None


def test_flex_attention_with_a_learned_bias(device):
    table = nn.Parameter(torch.randn(2, 9))

    def attend(q):
        return flex_attention(q, q, q, lambda score, b, h, i, j: score + table[h, i - j])

    fast = compiled(attend, options={"device": device})
    for length in (4, 7):
        q = torch.randn(1, 2, length, 8)
        assert_matches(fast(q), attend(q))


def test_dynamic_sizes_share_one_program(models):
    # With the batch first the layer takes its fast path, which torch 2.11 cannot trace.
    module = nn.TransformerEncoderLayer(8, 2, 16, batch_first=torch.__version__ >= "2.14").eval()
    fast = compiled(module, dynamic=True)
    for shape in [(3, 5, 8), (4, 9, 8), (2, 2, 8)]:
        x = torch.randn(shape)
        assert_matches(fast(x), module(x))
    assert len(models) == 1
    assert "attention" in models[0]._core.describe_last_run()


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 24), nn.Linear(8, 2)

    def forward(self, x):
        q, k, v = self.first(x).chunk(3, -1)
        x = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.last((x @ k.mT).softmax(-1) @ v)[:, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_kernels_are_those_of_the_exported_model(models, mode):
    module, x = Windows(), torch.randn(2, 5, 8)
    exported = envoi.load(envoi.export(module, (x,)), device="cpu")
    with mode():
        assert_matches([compiled(module)(x), exported(x)], [module(x)] * 2)
    assert models[0]._core.describe_last_run() == exported._core.describe_last_run()


def test_the_fast_path_of_a_stock_encoder_with_masks():
    options = {"batch_first": True, "norm_first": True, "activation": "gelu"}
    module, x = nn.TransformerEncoderLayer(8, 2, 16, **options).eval(), torch.randn(3, 3, 8)
    padding = torch.tensor([[0, 0, 1], [0, 1, 1], [0, 0, 0]]).bool()
    causal = torch.ones(3, 3).triu(1).bool()

    def both(x):
        return module(x, src_key_padding_mask=padding), module(x, causal, padding)

    assert_matches(compiled(both)(x), both(x))


def test_the_attention_kernels_that_torch_chooses_on_cuda():
    """Tracing does not run them, so no GPU is needed."""
    aten, attend = torch.ops.aten, nn.functional.scaled_dot_product_attention

    def chosen(q, k, bias):
        return [
            aten._scaled_dot_product_flash_attention(q, q, q, is_causal=True)[0],
            aten._scaled_dot_product_efficient_attention(q, k, k, bias, False, scale=0.5)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, is_causal=True)[0],
        ]

    q, k, bias = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 3, 5)
    expected = [
        attend(q, q, q, is_causal=True),
        attend(q, k, k, bias, scale=0.5),
        attend(q, k, k, is_causal=True),
    ]
    assert_matches(compiled(chosen)(q, k, bias), expected)
    with pytest.raises(BackendCompilerFailed, match="flash_attention"):
        compiled(lambda: aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0])()


@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_tensors_stay_on_the_gpu(models, device):
    module = nn.TransformerEncoderLayer(16, 2, 16, activation=torch.tanh).eval()
    x = torch.randn(5, 3, 16)
    expected = module(x)
    assert_matches(compiled(module.cuda())(x.cuda()), expected.cuda())
    assert [model.device for model in models] == [device]


def test_numbers_go_in_and_come_out():
    def function(x, count, scale):
        return x[:count].repeat(count, 1) * scale, x.shape[0] * count, count, None

    fast = compiled(function, dynamic=True)
    for rows, count, scale in [(5, 2, 0.5), (7, 4, 1.5), (1, 1, -2.0), (6, 0, 3.0)]:
        x = torch.randn(rows, 3)
        assert_matches(fast(x, count, scale), function(x, count, scale))


def test_graph_breaks_keep_eagers_strides(models):
    def function(x):
        y = x.permute(2, 0, 1).sin()
        if y.sum() > 0:
            y = y * 2
        torch._dynamo.graph_break()
        return y, y.permute(1, 2, 0).view(-1)

    fast = compiled(function)
    for x in (torch.rand(2, 3, 4), -torch.rand(2, 3, 4)):
        actual, expected = fast(x), function(x)
        assert_matches(actual, expected)
        assert actual[0].stride() == expected[0].stride()
    assert len(models) >= 2


def test_inputs_and_buffers_change_as_in_eager():
    def function(norm, x, window):
        window.add_(1)
        return norm(x), x[1]

    outcomes = []
    for call in (compiled(function), function):
        norm, x = nn.BatchNorm1d(3), torch.arange(12.0).reshape(4, 3) ** 2
        call(norm, x, x[:2])
        y, row = call(norm, x, x[:2])
        row.zero_()
        outcomes.append([y, x, norm.running_mean, norm.running_var, norm.num_batches_tracked])
    assert_matches(*outcomes)


def test_constants_and_autocast():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ torch.tensor([[1.0, 2.0], [3.0, 4.0]])

    x = torch.tensor([[0.5, -2.0]])
    assert_matches(compiled(function)(x), function(x), exact=True)


def test_gradients_are_refused():
    module, x = network(), torch.randn(2, 3, 4, 4)
    fast = compiled(module)
    with torch.inference_mode():
        assert_matches(fast(x), module(x))
    with torch.enable_grad():
        with pytest.raises(BackendCompilerFailed, match=r"inference only.*no_grad"):
            fast(x)
        module.requires_grad_(False)
        assert_matches(fast(x), module(x))


def test_an_unsupported_operator_or_option_is_named():
    x = torch.randn(2, 2, 3, 4)
    with pytest.raises(BackendCompilerFailed, match=Unlowerable.OPERATOR):
        compiled(Unlowerable())(x)
    with pytest.raises(
        BackendCompilerFailed, match="device, threads, precision, freeze, not 'tune'"
    ):
        compiled(torch.sin, options={"tune": True})(x)
