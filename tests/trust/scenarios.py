"""What test_processes.py runs in a process of its own: python scenarios.py NAME DEVICE."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import envoi
from envoi import _core
from support import graphs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"


def waiting_program():
    """It counts the turns of a loop, which goes on for as long as its caller's flag is true."""

    def inner(outputs):
        graph = _core.Graph()
        count = graph.add("input", [], dtype="int32", shape=[])
        flag = graph.add("input", [], dtype="bool", shape=[])
        following = graph.add("elementwise", [count, graph.add_literal("int32", 1)], op="add")
        graph.add_output({"flag": flag, "following": following}[outputs])
        return graph

    def build(graph, flag):
        operands = [graph.add_literal("int32", 0), flag]
        loop = graph.add("loop", operands, condition=inner("flag"), body=inner("following"))
        return [graph.add("result", [loop], index=0, shape=[])]

    return graphs.program([("bool", [])], build)


@contextlib.contextmanager
def another_thread_calling(model):
    flag = np.array(True)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model, flag)
        try:
            yield call
        finally:
            flag[...] = False


def python_runs_during_a_call(device):
    model = envoi.load(waiting_program(), device)
    turns = 0
    while turns == 0:
        with another_thread_calling(model) as call:
            time.sleep(0.01)
        (turns,) = call.result()


@contextlib.contextmanager
def interrupted(handler=signal.default_int_handler, expected=KeyboardInterrupt):
    """Signals the process soon, and requires that the block ends with that exception.

    The system's timer does it, since a thread would need the GIL.
    """
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    except expected:
        return
    raise AssertionError("the block ended by itself")


def interrupting_calls(device):
    model = envoi.load(waiting_program(), device)
    flag = np.array(True)
    with interrupted():
        model(flag)
    assert model(np.array(False)) == (0,)

    with interrupted(lambda *_: sys.exit(), SystemExit):
        model(flag)
    with interrupted(lambda *_: model.reset(), envoi.DeviceError):
        model(flag)

    # The other thread's loop goes on, while this one gives up its wait for a turn.
    with another_thread_calling(model) as call:
        for use in (lambda: model(np.array(False)), model.reset, model.fork):
            with interrupted():
                while True:
                    use()
        assert not call.done()
    assert call.result()[0] > 0
    assert model(np.array(False)) == (0,)


def interrupting_a_pte(device):
    import torch

    from support.running import Pte, export

    def count_down(x):
        return torch.while_loop(lambda x: x.sum() != 0, lambda x: (x - 1,), (x,))

    pte = Pte(export(count_down, torch.ones(1)))
    pte.assert_whole()
    run = pte.load(device)
    with interrupted():
        run(torch.tensor([0.5]))
    assert run(torch.tensor([3.0])) == [0]


def exit_with_daemons(device):
    """Leaves a daemon thread in each kind of call, and one that an exit handler waits for."""
    import envoi.array_api as xp

    path, image = FIXTURES / "wide_convolution.envoi", np.ones((1, 16, 12, 12), np.float32)
    model, endless = envoi.load(path, device), envoi.load(waiting_program(), device)
    x = xp.ones((200, 200), dtype=xp.float32, device=device)
    jitted = envoi.jit(lambda x: x @ x + 1)
    started, stopped = threading.Semaphore(0), threading.Event()

    def start(action, is_done=lambda: False):
        def repeat():
            started.release()
            while not is_done():
                action()

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        started.acquire()
        return thread

    for action in (
        lambda: model(image),
        lambda: envoi.load(path, device)(image),
        lambda: x @ x,
        lambda: x + x,
        lambda: x[x > 0],
        lambda: xp.clip(x, np.float32(0), 1),
        lambda: jitted(x),
        lambda: envoi.jit(lambda y: y + x)(x),
    ):
        action()
        start(action)
    for _ in range(2):
        start(lambda: endless(np.array(True)))
    joined = start(lambda: model(image), stopped.is_set)
    atexit.register(lambda: stopped.set() or joined.join())
    time.sleep(0.1)


def exit_with_daemons_on_tensors(device):
    import torch

    model = envoi.load(FIXTURES / "wide_convolution.envoi", device)
    x = torch.ones(1, 16, 12, 12, device="cuda" if device == "cuda" else "cpu")
    model(x)

    def repeat():
        while True:
            model(x)

    for _ in range(8):
        threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.1)


def in_child(action):
    """What a forked child's `action` returns or raises, as text."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = action()
        except BaseException as error:
            outcome = f"{type(error).__name__}: {error}"
        os.write(writing, str(outcome).encode())
        os._exit(0)
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
    with open(reading) as pipe:
        return pipe.read()


def assert_works_or_refuses(outcome, expected, device):
    if device == "cpu":
        assert outcome == expected, outcome
    else:
        assert outcome.startswith("DeviceError"), outcome
        assert "spawn" in outcome, outcome


def fork_while_idle(device):
    models = [envoi.load(waiting_program(), device)]
    assert models[0](np.array(False)) == (0,)
    assert_works_or_refuses(in_child(lambda: models[0](np.array(False))[0]), "0", device)
    assert in_child(lambda: models.clear() or "dropped") == "dropped"
    assert models[0](np.array(False)) == (0,)


def fork_during_a_call(device):
    program = waiting_program()
    model = envoi.load(program, device)
    with another_thread_calling(model) as call:
        while "another thread was inside a call" not in in_child(lambda: model(np.array(False))):
            assert not call.done()
        assert in_child(model.reset).startswith("DeviceError")
        outcome = in_child(lambda: envoi.load(program, device)(np.array(False))[0])
        assert_works_or_refuses(outcome, "0", device)
    assert model(np.array(False)) == (0,)


def fork_during_an_array_call(device):
    import envoi.array_api as xp

    x = xp.ones((600, 600), dtype=xp.float32, device=device)
    done = threading.Event()

    def multiply():
        while not done.is_set():
            x @ x

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(multiply)
        try:
            while not (outcome := in_child(lambda: float(xp.sum(x)))).startswith("DeviceError"):
                assert outcome == "360000.0"
                assert not call.done()
        finally:
            done.set()
    assert "spawn" in outcome
    assert float(xp.sum(x)) == 360000


def usage():
    """Resident bytes, open files and threads."""
    if gc.isenabled():
        gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
    return np.array([pages * os.sysconf("SC_PAGESIZE"), *counts])


def assert_flat(action, times):
    for _ in range(times // 10):
        action()
    before = usage()
    for _ in range(times):
        action()
    growth = usage() - before
    print("growth in bytes, files and threads:", growth)
    assert (growth <= [2**19, 0, 0]).all()


def memory_over_calls(device):
    model = envoi.load(FIXTURES / "state.envoi", device)
    row, good, bad = np.ones((1, 3), np.float32), np.array([1]), np.array([9])

    def ten_calls():
        for _ in range(9):
            model(good, row)
        try:
            model(bad, row)
        except envoi.InputError:
            return
        raise AssertionError("the index is out of range")

    assert_flat(ten_calls, 10_000)
    assert model(good, row) == 10 + 9 * 11_000 + 1


def memory_over_loads(device):
    x = np.ones((1, 16, 12, 12), np.float32)
    assert_flat(lambda: envoi.load(FIXTURES / "wide_convolution.envoi", device)(x), 1000)


def bytes_in_use(device):
    """Of the host's memory, and on cuda of the GPU's too."""
    if device != "cuda":
        return usage()[0]
    import torch

    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return usage()[0] + total - free


def memory_after_dropping(device):
    """Functions and models that go leave no copy of their weights, in any form, on any side."""
    import envoi.array_api as xp

    # The C library returns blocks of over 32 MiB to the system as soon as they are freed.
    count, shape = 3, (3000, 3000)
    weight_bytes = 4 * shape[0] * shape[1]
    row = np.ones((1, shape[0]), np.float32)
    x = xp.asarray(row, device=device)

    weight = xp.empty(shape, dtype=xp.float32, device=device)

    def jitted(value):
        weight[...] = value
        # A product packs its weight, and a sum reads it as it is.
        function = envoi.jit(lambda x: x @ weight + xp.sum(x * weight, axis=0))
        assert xp.all(function(x) == 2 * value * shape[0])
        return function

    def loaded(value):
        def build(graph, x):
            weight = graphs.constant(graph, np.full(shape, value, np.float32))
            return [graph.add("matmul", [x, weight])]

        model = envoi.load(graphs.program([("float32", row.shape)], build), device)
        assert (model(row)[0] == value * shape[0]).all()
        return model

    # Dropping must be enough, with no help from the cycle collector.
    gc.disable()
    for make in (jitted, loaded):
        make(1)
        before = bytes_in_use(device)
        kept = [make(value) for value in range(1, 1 + count)]
        assert bytes_in_use(device) - before > (count - 1) * weight_bytes
        kept.clear()
        left = bytes_in_use(device) - before
        print(make.__name__, "left", left)
        assert left < weight_bytes


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
