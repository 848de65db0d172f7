"""Runs PyTorch's own operator samples, and sorts each into an Outcome.

The samples of one entry and dtype are exported together, which is many times quicker.
"""

import collections
import enum
import functools
import random
import warnings
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import envoi
from envoi._lowering.aliasing import Aliases
from envoi._lowering.decompose import decompose
from envoi._lowering.registry import named_arguments
from envoi._lowering.support import why_unsupported
from envoi._lowering.unsupported import Unsupported
from support.running import copies, export, load

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
BATCH = 40
#: PyTorch's tolerance for these samples on another device than its CPU: `test_compare_cpu`.
ACROSS_DEVICES = {"rtol": 1e-3, "atol": 1e-3}

_WIDER = {
    torch.bfloat16: torch.float64,
    torch.float16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


class Outcome(enum.StrEnum):
    MATCHES = "matches eager PyTorch"
    MATCHES_FLOAT32 = "is in bfloat16, and matches eager PyTorch run in float32"
    MATCHES_ACROSS_DEVICES = "is in float32, and matches within PyTorch's tolerance between devices"
    MATCHES_FLOAT64 = "is a remainder that overflows in eager PyTorch, and matches it in float64"
    UNSPECIFIED = "has the right types, and PyTorch leaves the values open"
    REFUSED = "is refused at export"
    NOT_EXPORTED = "fails in eager PyTorch, or torch.export fails or changes its result"
    REFUSED_CORE = "is refused although it decomposes to Core ATen"
    WRONG = "is wrong"
    CRASHES = "raises or crashes"


FAILURES = (Outcome.REFUSED_CORE, Outcome.WRONG, Outcome.CRASHES)


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {entry.full_name: entry for entry in op_db}


def dtypes_of(name):
    return [dtype for dtype in DTYPES if entries()[name].supports_dtype(dtype, "cpu")]


class Sample:
    def __init__(self, entry, sample):
        self.entry, self.summary = entry, sample.summary()
        self._leaves, self._nesting = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs)
        )
        # Dense copies, so that no two inputs share memory.
        self.tensors = [x.detach().clone() for x in self._leaves if isinstance(x, torch.Tensor)]

    @property
    def is_uninitialized(self):
        """torch 2.11 does not mark such entries."""
        return getattr(self.entry, "has_nondeterministic_output", "empty" in self.entry.name)

    def __call__(self, *tensors, dtypes=None):
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        if dtypes:
            leaves = [dtypes.get(x, x) if isinstance(x, torch.dtype) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        return pytree.tree_leaves(self.entry.op(*args, **kwargs))

    def _in_dtypes(self, dtypes):
        wider = (x.to(dtypes.get(x.dtype, x.dtype), copy=True) for x in self.tensors)
        return self(*wider, dtypes=dtypes)

    def in_float32(self):
        return self._in_dtypes({torch.bfloat16: torch.float32})

    def in_float64(self):
        torch.set_default_dtype(torch.float64)
        try:
            return self._in_dtypes(_WIDER)
        finally:
            torch.set_default_dtype(torch.float32)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""


def _export(samples):
    def forward(*groups):
        return [sample(*group) for sample, group in zip(samples, groups, strict=True)]

    return export(forward, *(copies(sample.tensors) for sample in samples))


def _nodes_by_sample(exported):
    """The calls on which each sample's results depend, and those that use what they make."""
    outputs = exported.graph.output_node().args[0]
    outputs = outputs[len(outputs) - exported.call_spec.out_spec.num_leaves :]
    for results in pytree.tree_unflatten(outputs, exported.call_spec.out_spec):
        found, pending = set(), [x for x in results if isinstance(x, torch.fx.Node)]
        while pending:
            node = pending.pop()
            if node not in found and node.op != "output":
                found.add(node)
                pending += [*node.all_input_nodes, *node.users]
        yield [node for node in found if node.op == "call_function"]


def _is_core(node):
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    if not is_operator or "_assert" in str(node.target):
        return True
    return torch.Tag.core in node.target.tags and "backward" not in str(node.target)


@functools.cache
def _decomposable():
    return set(torch.export.default_decompositions().keys())


def _stays_outside_core(node):
    """Tells, for most refused nodes, what the slow `run_decompositions` would."""
    if node.op != "call_function" or _is_core(node) or node.target._schema.is_mutable:
        return False
    if not node.target._can_decompose():
        return node.target not in _decomposable()
    try:
        return any(map(_stays_outside_core, decompose(node).module.graph.nodes))
    except Unsupported:
        return False


def _decompose_to_core(exported, reasons):
    """For each sample with a reason to be refused."""
    pairs = zip(_nodes_by_sample(exported), reasons, strict=True)
    if all(any(map(_stays_outside_core, nodes)) for nodes, reason in pairs if reason):
        return [False] * len(reasons)
    try:
        decomposed = _nodes_by_sample(exported.run_decompositions())
        return [all(map(_is_core, nodes)) for nodes in decomposed]
    except Exception:
        return [False] * len(reasons)


def _is_unspecified(sample, nodes):
    return sample.is_uninitialized or any(map(_draws, nodes))


def _draws(node):
    """Dropout and attention are marked as random even where they draw nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    given |= named_arguments(node)
    return all(given.get(name, True) for name in ("dropout_p", "train", "training"))


def _mismatch(actual, expected, **tolerance):
    try:
        torch.testing.assert_close(
            actual, expected, equal_nan=True, check_device=False, **tolerance
        )
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:300]
    return None


def _types(values):
    return [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else type(x) for x in values]


def _is_as_close_as_eager(actual, expected, exact):
    """Within the default tolerance of float64's result, plus eager's own worst error."""
    if not isinstance(actual, torch.Tensor) or actual.dtype not in _WIDER:
        return _mismatch(actual, expected) is None
    rtol, atol = torch.testing._comparison.default_tolerances(actual)
    actual, expected = actual.to(exact.dtype), expected.to(exact.dtype)
    eager_error = (expected - exact).abs().nan_to_num(0, 0, 0)
    slack = atol + 2 * float(eager_error.max()) if exact.numel() else 0
    near_exact = torch.isclose(actual, exact, rtol, slack, equal_nan=True)
    return bool((near_exact | torch.isclose(actual, expected, rtol, atol, equal_nan=True)).all())


def _near_miss(sample, actual, expected):
    """The outcome of a sample that misses the default tolerance against eager in its own dtype."""
    if not all(map(_is_as_close_as_eager, actual, expected, sample.in_float64())):
        return Outcome.WRONG
    if all(x.dtype != torch.bfloat16 for x in (*sample.tensors, *expected)):
        is_close = _mismatch(actual, expected, **ACROSS_DEVICES) is None
        return Outcome.MATCHES_ACROSS_DEVICES if is_close else Outcome.WRONG
    # As PyTorch tests its compiler, which also keeps half types in float32: `reference_in_float`.
    reference = [x.to(like.dtype) for x, like in zip(sample.in_float32(), expected, strict=True)]
    return Outcome.MATCHES_FLOAT32 if _mismatch(actual, reference) is None else Outcome.WRONG


def _sorts_alike(x, order, expected):
    """Whether, along some axis, both are permutations that give the same values."""
    return any(
        torch.equal(order.sort(axis)[0], expected.sort(axis)[0])
        and order.max() < x.shape[axis]
        and torch.equal(x.gather(axis, order), x.gather(axis, expected))
        for axis in range(x.dim())
    )


def _breaks_ties_differently(sample, actual, expected):
    """An unstable sort may name any of several equal elements."""
    if sample.entry.name == "argsort" and "'stable': 'True'" not in sample.summary:
        return _sorts_alike(sample.tensors[0], actual[0], expected[0])
    if sample.entry.name not in ("topk", "kthvalue", "median", "sort") or len(actual) != 2:
        return False
    if "'stable': 'True'" in sample.summary or _mismatch(actual[0], expected[0]):
        return False
    x, (values, positions) = sample.tensors[0], actual
    for axis in range(x.dim()):
        kept = positions if positions.dim() == x.dim() else positions.unsqueeze(axis)
        others_agree = all(kept.shape[at] == x.shape[at] for at in range(x.dim()) if at != axis)
        if not others_agree or kept.max() >= x.shape[axis]:
            continue
        if torch.equal(x.gather(axis, kept).reshape(values.shape), values):
            return True
    return False


def _is_exact_where_eager_overflows(sample, actual, expected):
    """Eager's vector code gives NaN for a remainder whose quotient is too large for float32.

    A remainder needs no rounding, so float64 gives the right one, as does eager's scalar code.
    """
    if sample.entry.name not in ("fmod", "remainder") or not expected[0].is_floating_point():
        return False
    (exact,) = sample.in_float64()
    mended = torch.where(expected[0].isnan(), exact.to(expected[0].dtype), expected[0])
    return _mismatch(actual, [mended]) is None


def _compare(sample, actual, nodes):
    expected = sample(*copies(sample.tensors))
    if _types(actual) != _types(expected):
        return Verdict(Outcome.WRONG, f"got {_types(actual)}, expected {_types(expected)}")
    if (problem := _mismatch(actual, expected)) is None:
        return Verdict(Outcome.MATCHES)
    if _is_unspecified(sample, nodes) or _breaks_ties_differently(sample, actual, expected):
        return Verdict(Outcome.UNSPECIFIED)
    if _is_exact_where_eager_overflows(sample, actual, expected):
        return Verdict(Outcome.MATCHES_FLOAT64)
    try:
        return Verdict(_near_miss(sample, actual, expected), problem)
    except RuntimeError:
        return Verdict(Outcome.WRONG, problem)


def _refusals(samples, exported, error):
    """A verdict for each sample that holds an unsupported node."""
    if len(samples) == 1:
        reasons = [" ".join(str(error).split())[:300]]
    elif Aliases(exported.graph).needs_functionalizing():
        return {}
    else:
        problems = (
            filter(None, map(why_unsupported, nodes)) for nodes in _nodes_by_sample(exported)
        )
        reasons = [next((f"{p.operator}: {p.reason}" for p in found), None) for found in problems]
    is_core = _decompose_to_core(exported, reasons)
    return {
        sample: Verdict(Outcome.REFUSED_CORE if core else Outcome.REFUSED, reason)
        for sample, reason, core in zip(samples, reasons, is_core, strict=True)
        if reason
    }


def _judge(samples, devices):
    """Each sample's worst verdict over the devices."""
    if not samples:
        return {}

    def apart(outcome, error):
        if len(samples) == 1:
            return {samples[0]: Verdict(outcome, f"{type(error).__name__}: {str(error)[:300]}")}
        return {sample: _judge([sample], devices)[sample] for sample in samples}

    try:
        exported = _export(samples)
    except Exception as error:
        return apart(Outcome.NOT_EXPORTED, error)
    try:
        program = envoi.export(exported)
        inputs = [sample.tensors for sample in samples]
        results = {device: load(program, device)(*copies(inputs)) for device in devices}
    except envoi.UnsupportedError as error:
        if "cannot lower" not in str(error) or not (refused := _refusals(samples, exported, error)):
            return apart(Outcome.CRASHES, error)
        return refused | _judge([sample for sample in samples if sample not in refused], devices)
    except Exception as error:
        return apart(Outcome.CRASHES, error)

    verdicts = {}
    for position, (sample, nodes) in enumerate(
        zip(samples, _nodes_by_sample(exported), strict=True)
    ):
        found = {device: _compare(sample, results[device][position], nodes) for device in devices}
        device = max(devices, key=lambda device: list(Outcome).index(found[device].outcome))
        verdicts[sample] = Verdict(found[device].outcome, f"on {device}: {found[device].detail}")
    return verdicts


def _runs_in_eager(sample):
    try:
        sample(*copies(sample.tensors))
    except Exception:
        return False
    return all(x.layout == torch.strided for x in sample.tensors)


def _survives_export(sample):
    """Whether torch's own run of the exported program agrees with eager."""
    try:
        module = _export([sample]).module()
        torch.manual_seed(0)
        (results,) = module(copies(sample.tensors))
    except Exception:
        return False
    torch.manual_seed(0)
    expected = sample(*copies(sample.tensors))
    return sample.is_uninitialized or _mismatch(results, expected) is None


def samples_of(name, dtype):
    """In a seeded order."""
    entry = entries()[name]
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        random.seed(0)
        samples = [Sample(entry, sample) for sample in entry.sample_inputs("cpu", dtype)]
    random.Random(0).shuffle(samples)
    return samples


def check(samples, devices):
    """Counts the outcomes of some samples of one entry and dtype, and lists the failures."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        valid = [sample for sample in samples if _runs_in_eager(sample)]
        verdicts = {}
        for start in range(0, len(valid), BATCH):
            verdicts |= _judge(valid[start : start + BATCH], devices)
        for sample, verdict in verdicts.items():
            if verdict.outcome in (Outcome.WRONG, Outcome.CRASHES) and not _survives_export(sample):
                verdicts[sample] = Verdict(Outcome.NOT_EXPORTED)
    counts = collections.Counter(verdict.outcome.name for verdict in verdicts.values())
    counts[Outcome.NOT_EXPORTED.name] += len(samples) - len(valid)
    failures = [
        f"{verdict.outcome}: {verdict.detail} <- {sample.summary}"
        for sample, verdict in verdicts.items()
        if verdict.outcome in FAILURES
    ]
    return +counts, failures
