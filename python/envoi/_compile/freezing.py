"""Chooses, at each call, a program in which the parameters and buffers are constants.

Dynamo passes them as inputs, and shares one graph among all instances of a module's class. Each
set of tensors therefore gets a variant of its own, which is used until one of them changes.
"""

import functools
import gc
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from envoi._core import InputError

#: Runs a graph on all of its inputs.
Runner = Callable[[Sequence[Any]], Sequence[Any]]
#: Compiles a graph whose inputs at these positions are constants.
Compiler = Callable[[Mapping[int, Tensor]], Runner]

# One change is a checkpoint that was loaded. A tensor that changes again stays an input.
_MAX_CHANGES = 2
# Enough for each layer of a deep model to be compiled by itself.
_MAX_VARIANTS = 256

# These run for every tensor in every call, which on a GPU may take only 100 µs in all.
_version = operator.attrgetter("_version")
_address = torch._C.TensorBase.data_ptr
_VARIANTS: "weakref.WeakSet[_Variant]" = weakref.WeakSet()


def _after_step(optimizer: Any, *arguments: Any) -> None:
    """A fused optimizer changes parameters without raising their versions."""
    groups = (group for group in optimizer.param_groups if group.get("fused"))
    if stepped := {id(parameter) for group in groups for parameter in group["params"]}:
        for variant in list(_VARIANTS):
            variant.mark_changed(stepped)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _batch_counters() -> dict[int, Tensor]:
    """By the id of a running statistic, its layer's `num_batches_tracked`.

    Training raises the version of that counter, and not of the statistics. A backend is not told
    which module a tensor belongs to, so this looks at every module's table of buffers.
    """
    counters = {}
    for buffers in gc.get_objects():
        if type(buffers) is not dict:
            continue
        if isinstance(counter := buffers.get("num_batches_tracked"), Tensor):
            counters.update({id(tensor): counter for tensor in buffers.values()})
    return counters


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the items at these positions, with no loop in Python."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[at] for at in positions]


class _Variant:
    """A program for one set of tensors. It keeps their memory alive, but not the tensors."""

    def __init__(
        self,
        tensors: Mapping[int, Tensor],
        counters: Mapping[int, Tensor],
        frozen: Sequence[int],
        run: Runner,
    ) -> None:
        self.run: Runner | None = run
        self.calls = 0
        self._references = {at: weakref.ref(x, self._release) for at, x in tensors.items()}
        self._frozen = frozen
        self._pick_frozen = _picker(frozen)
        # While these live, no new memory can have one of their addresses.
        with torch.inference_mode(False):
            self._memory = [tensors[at].detach() for at in frozen]
        self._addresses = list(map(_address, self._memory))
        # An alias shares its tensor's version.
        self._witnesses = list(self._memory)
        self._witnessed = [{at} for at in frozen]
        for counter in {id(x): x for x in counters.values()}.values():
            self._witnesses.append(counter)
            self._witnessed.append({at for at in counters if counters[at] is counter})
        self._versions = list(map(_version, self._witnesses))
        self._marked: set[int] = set()
        _VARIANTS.add(self)

    def _release(self, reference: object) -> None:
        self.run, self._memory, self._witnesses = None, [], []

    def mark_changed(self, identities: Collection[int]) -> None:
        self._marked.update(at for at in self._frozen if id(self._references[at]()) in identities)

    def try_running(
        self, inputs: Sequence[Any], is_for: Callable[[Sequence[Any]], bool] = lambda _: True
    ) -> Sequence[Any] | None:
        """The results, unless a tensor has changed or `is_for` finds that they are other tensors.

        The program changes no input, so it starts first, and a GPU works while the host checks.
        """
        if (run := self.run) is None:
            return None
        try:
            results = run(inputs)
        except InputError:
            if is_for(inputs) and self.is_current(inputs):
                raise
            return None
        if not (is_for(inputs) and self.is_current(inputs)):
            return None
        self.calls += 1
        return results

    def is_current(self, inputs: Sequence[Any]) -> bool:
        """For the very tensors that it was made of."""
        return (
            not self._marked
            and list(map(_version, self._witnesses)) == self._versions
            and list(map(_address, self._pick_frozen(inputs))) == self._addresses
        )

    def replaced(self, inputs: Sequence[Any]) -> set[int]:
        return {at for at, held in self._references.items() if held() is not inputs[at]}

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        changed = set(self._marked)
        # A variant that has been released has no witnesses left.
        versions = zip(self._witnessed, self._witnesses, self._versions, strict=False)
        for positions, witness, version in versions:
            if _version(witness) != version:
                changed |= positions
        addresses = zip(self._frozen, self._addresses, strict=True)
        return changed | {at for at, address in addresses if _address(inputs[at]) != address}


class Freezer:
    """Runs one graph. It freezes the inputs at `positions`; `statistics` are batch norm's."""

    def __init__(
        self, compiler: Compiler, positions: Collection[int], statistics: Collection[int]
    ) -> None:
        self._compile = compiler
        self._unfrozen = functools.cache(lambda: compiler({}))
        self._statistics = statistics
        self._restart(sorted(positions))
        self._changes: Counter[int] = Counter()
        self._lock = threading.Lock()
        _watch_optimizers()

    def _restart(self, positions: list[int]) -> None:
        self._positions = positions
        self._pick = _picker(positions)
        self._variants: dict[tuple[int, ...], _Variant] = {}

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if (results := self._try_running(inputs)) is not None:
            return results
        with self._lock:
            # Another thread may have compiled meanwhile.
            variant = self._variants.get(self._key(inputs))
            run = variant.run if variant and variant.is_current(inputs) else None
            if run is None:
                self._count_changes(inputs)
                run = self._freeze(inputs)
        return run(inputs)

    def _try_running(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        if len(known := list(self._variants.items())) == 1:
            # It is nearly always the right one, so even that is checked while it runs.
            key, only = known[0]
            return only.try_running(inputs, lambda inputs: self._key(inputs) == key)
        variant = self._variants.get(self._key(inputs))
        return None if variant is None else variant.try_running(inputs)

    def _key(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(id, self._pick(inputs)))

    def _count_changes(self, inputs: Sequence[Any]) -> None:
        """Drops the variants that these inputs have outdated, and those whose tensors are gone."""
        for key, variant in list(self._variants.items()):
            replaced = variant.replaced(inputs)
            is_same_module = 2 * len(replaced) < len(key)
            if is_same_module:
                self._changes.update(replaced | variant.changed(inputs))
            elif variant.run is not None:
                continue
            elif variant.calls == 0:
                # It served one call, as when a caller makes new tensors each time.
                self._changes.update(replaced)
            del self._variants[key]
        steady = [at for at in self._positions if self._changes[at] < _MAX_CHANGES]
        if steady != self._positions:
            self._restart(steady)

    def _freeze(self, inputs: Sequence[Any]) -> Runner:
        if len(self._variants) >= _MAX_VARIANTS:
            self._restart([])
        tensors = {at: inputs[at] for at in self._positions}
        buffers = {at: x for at, x in tensors.items() if not isinstance(x, torch.nn.Parameter)}
        found = _batch_counters() if buffers else {}
        counters = {at: found[id(x)] for at, x in buffers.items() if id(x) in found}
        frozen = [at for at in tensors if self._shows_changes(at, tensors[at], counters.get(at))]
        counters = {at: counters[at] for at in frozen if at in counters}
        constants = {at: tensors[at].detach() for at in frozen}
        run = self._compile(constants) if frozen else self._unfrozen()
        self._variants[self._key(inputs)] = _Variant(tensors, counters, frozen, run)
        return run

    def _shows_changes(self, position: int, tensor: Tensor, counter: Tensor | None) -> bool:
        # A tensor that was made under inference_mode has no version.
        if tensor.is_inference():
            return False
        return position not in self._statistics if counter is None else not counter.is_inference()
