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

#: Runs a graph on all of its inputs.
Runner = Callable[[Sequence[Any]], Sequence[Any]]
#: Compiles a graph whose inputs at these positions are constants.
Compiler = Callable[[Mapping[int, Tensor]], Runner]

# One change is a checkpoint that was loaded. A tensor that changes again stays an input.
_MAX_CHANGES = 2
# Enough for each layer of a deep model to be compiled by itself.
_MAX_VARIANTS = 256

_version = operator.attrgetter("_version")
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


def _batch_counters(statistics: Sequence[Tensor]) -> dict[int, Tensor]:
    """By the id of a running statistic, its layer's `num_batches_tracked`.

    Training raises the version of that counter, and not of the statistics.
    """
    holders = gc.get_referrers(*statistics) if statistics else ()
    return {
        id(tensor): counter
        for buffers in holders
        if type(buffers) is dict
        and isinstance(counter := buffers.get("num_batches_tracked"), Tensor)
        for tensor in buffers.values()
    }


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
        # While these live, no new memory can have one of their addresses.
        with torch.inference_mode(False):
            self._memory = [tensors[at].detach() for at in frozen]
        self._addresses = [x.data_ptr() for x in self._memory]
        # An alias shares its tensor's version.
        self._witnesses = [*self._memory, *(counters[at] for at in frozen if at in counters)]
        self._witnessed = [*frozen, *(at for at in frozen if at in counters)]
        self._versions = list(map(_version, self._witnesses))
        self._marked: set[int] = set()
        _VARIANTS.add(self)

    def _release(self, reference: object) -> None:
        self.run, self._memory, self._witnesses = None, [], []

    def mark_changed(self, identities: Collection[int]) -> None:
        self._marked.update(at for at in self._frozen if id(self._references[at]()) in identities)

    def is_current(self, inputs: Sequence[Any]) -> bool:
        """For the very tensors that it was made of."""
        return (
            not self._marked
            and list(map(_version, self._witnesses)) == self._versions
            and [inputs[at].data_ptr() for at in self._frozen] == self._addresses
        )

    def replaced(self, inputs: Sequence[Any]) -> set[int]:
        return {at for at, held in self._references.items() if held() is not inputs[at]}

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        versions = zip(self._witnessed, self._witnesses, self._versions, strict=False)
        addresses = zip(self._frozen, self._addresses, strict=True)
        return (
            self._marked
            | {at for at, witness, version in versions if witness._version != version}
            | {at for at, address in addresses if inputs[at].data_ptr() != address}
        )


class Freezer:
    """Runs one graph. It freezes the inputs at `positions`; `statistics` are batch norm's."""

    def __init__(
        self, compiler: Compiler, positions: Collection[int], statistics: Collection[int]
    ) -> None:
        self._compile = compiler
        self._unfrozen = functools.cache(lambda: compiler({}))
        self._positions = sorted(positions)
        self._statistics = statistics
        self._variants: dict[tuple[int, ...], _Variant] = {}
        self._changes: Counter[int] = Counter()
        self._lock = threading.Lock()
        _watch_optimizers()

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with self._lock:
            variant = self._variants.get(self._key(inputs))
            run = variant and variant.run
            if variant and run and variant.is_current(inputs):
                variant.calls += 1
            else:
                self._count_changes(inputs)
                run = self._freeze(inputs)
        return run(inputs)

    def _key(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple([id(inputs[at]) for at in self._positions])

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
            self._positions = steady
            self._variants.clear()

    def _freeze(self, inputs: Sequence[Any]) -> Runner:
        if len(self._variants) >= _MAX_VARIANTS:
            self._positions = []
            self._variants.clear()
        if not self._positions:
            return self._unfrozen()
        tensors = {at: inputs[at] for at in self._positions}
        statistics = {at: x for at, x in tensors.items() if at in self._statistics}
        found = _batch_counters(list(statistics.values()))
        counters = {at: found[id(x)] for at, x in statistics.items() if id(x) in found}
        # A tensor that was made under inference_mode has no version.
        frozen = [
            at
            for at, x in tensors.items()
            if not (x.is_inference() or counters.get(at, x).is_inference())
            and (at in counters or at not in statistics)
        ]
        constants = {at: tensors[at].detach() for at in frozen}
        run = self._compile(constants) if frozen else self._unfrozen()
        self._variants[self._key(inputs)] = _Variant(tensors, counters, frozen, run)
        return run
