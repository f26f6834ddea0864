"""Threads that run short native tasks, and never take the GIL.

A Python thread must win the GIL to start a task and again to end it. In a virtual machine each of
those hand-overs takes up to 0.1 ms, which is as long as copying a megabyte does. These threads stay
in a small native loop, where they wait on a semaphore that counts the tasks in a ring.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ptxexpr.jit.threads import thread_count
from ptxexpr.util import forks, interrupts
from ptxexpr.util.strided import address_of, collapse

# A crew's memory, in words: the semaphore, three counts of tasks, and the ring.
_POSTED, _TAKEN, _FINISHED, _RING = 8, 16, 24, 32
_RING_TASKS, _TASK_WORDS = 256, 8
_MOST_CREWS = 4  # callers beyond so many at once work alone
_COPY_TASKS, _LEAST_SHARED_BYTES = 8, 2**20
# A helper that was woken looks for more tasks so many times before it sleeps again. That takes
# about as long as waking it would: some tenths of a millisecond.
_POLLS = 2000

_CAN_HELP = sys.platform == "linux"  # which has the semaphores

_TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


class Task(NamedTuple):
    """Calls `function(a, b, c)` so many times, with `a` and `b` a step further each time."""

    function: int
    a: int
    b: int = 0
    c: int = 0
    times: int = 1
    a_step: int = 0
    b_step: int = 0
    done: int = 0

    def run(self) -> None:
        """On this thread, without the GIL."""
        for time in range(self.times):
            _TASK(self.function)(self.a + time * self.a_step, self.b + time * self.b_step, self.c)


class Crew:
    """Serves one caller at a time, who also takes tasks while waiting."""

    has_helpers = False

    def post(self, tasks: Sequence[Task], keep: object) -> int:
        """Gives a ticket for `wait`. `keep` is held for as long as the tasks may run."""
        for task in tasks:
            task.run()
        return 0

    def wait(self, ticket: int | None = None) -> None:
        """For the tasks up to that ticket's, or for all."""

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> int:
        """Posts a copy between arrays of one shape and dtype that do not overlap."""
        np.copyto(target, source)
        return 0


class _Helped(Crew):
    has_helpers = True

    def __init__(self) -> None:
        self._words = np.zeros(_RING + _RING_TASKS * _TASK_WORDS, np.int64)
        self._ring = self._words[_RING:].reshape(_RING_TASKS, _TASK_WORDS)
        self._address, self._code = address_of(self._words), _code()
        self._kept: list[object] = []
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self._address), 0, 0)
        with contextlib.suppress(RuntimeError):  # at exit, when the caller will do it all
            for _ in range(thread_count() - 1):
                threading.Thread(target=self._serve, name="ptxexpr", daemon=True).start()

    def post(self, tasks: Sequence[Task], keep: object) -> int:
        posted = self._words.item(_POSTED)
        ticket = posted + len(tasks)
        if ticket - self._words.item(_FINISHED) > _RING_TASKS:
            self.wait()
        self._kept.append(keep)
        for number, task in enumerate(tasks, posted):
            self._ring[number % _RING_TASKS] = task
        self._code.post(self._address, len(tasks), 0)
        return int(ticket)

    def wait(self, ticket: int | None = None) -> None:
        self._code.wait(self._address, self._words.item(_POSTED) if ticket is None else ticket, 0)
        if ticket is None:
            self._kept.clear()

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> int:
        (*outer, lines), (to, of) = collapse(target.shape, [target, source])
        size, function = target.itemsize, self._code.memcpy
        if outer and to[-1] == of[-1] == size:
            size, lines, to, of = size * lines, outer.pop(), to[:-1], of[:-1]
        if outer:
            return super().copy(target, source)
        a, b, step = address_of(target), address_of(source), -(-lines // _COPY_TASKS)
        tasks = []
        for first in range(0, lines, step):
            count, starts = min(step, lines - first), (a + first * to[0], b + first * of[0])
            if to[0] == of[0] == size:
                tasks.append(Task(function, *starts, count * size))
            else:
                tasks.append(Task(function, *starts, size, count, to[0], of[0]))
        return self.post(tasks, (target, source))

    def _serve(self) -> None:
        self._code.serve(self._address, 0, 0)


_idle: list[Crew | None] = []  # None is the place of one that is yet to be started


def _vacate() -> None:
    _idle[:] = [None] * (_MOST_CREWS if _CAN_HELP else 0)


_vacate()
forks.in_child(_vacate)  # a child has none of the threads


@contextlib.contextmanager
def hired() -> Iterator[Crew]:
    """A crew, all of whose tasks are done by the end."""
    try:
        crew = _idle.pop()
    except IndexError:
        crew = Crew()
    try:
        if crew is None:
            with interrupts.deferred():
                crew = _Helped()
        try:
            yield crew
        finally:
            crew.wait()
    finally:
        if crew is None:
            _idle.insert(0, None)
        elif crew.has_helpers:
            _idle.append(crew)


def concatenate(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Of C-ordered arrays of one dtype, with a thread for each if they are large."""
    if sum(part.nbytes for part in parts) < _LEAST_SHARED_BYTES or not _CAN_HELP:
        return np.concatenate(parts)
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    places = itertools.accumulate((part.nbytes for part in parts), initial=address_of(whole))
    with hired() as workers:
        for place, part in zip(places, parts, strict=False):
            workers.post(
                [Task(_code().memcpy, place, address_of(part), part.nbytes)], (whole, part)
            )
    return whole


class _Code(NamedTuple):
    serve: Any  # (crew), for ever
    post: Any  # (crew, tasks)
    wait: Any  # (crew, ticket)
    memcpy: int
    engine: object  # which owns their memory


@functools.cache
def _code() -> _Code:
    with forks.setup():
        llvm, names = forks.load("llvmlite.binding"), ("serve", "post", "wait")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = llvm.parse_assembly(str(_write()), llvm.create_context())
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        engine = llvm.create_mcjit_compiler(module, target)
        engine.finalize_object()
    serve, post, wait = (_TASK(engine.get_function_address(name)) for name in names)
    return _Code(serve, post, wait, _in_libc("memcpy"), engine)


def _in_libc(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


def _write() -> Any:
    """The LLVM module. Every value in it is a 64-bit word, addresses too."""
    ir = forks.load("llvmlite.ir")
    module, word, b = ir.Module(), ir.IntType(64), ir.IRBuilder()

    def begin(name: str) -> Any:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [word] * 3), name)
        b.position_at_end(function.append_basic_block())
        return function.args

    def at(base: Any, offset: int) -> Any:
        return b.inttoptr(b.add(base, word(8 * offset)), word.as_pointer())

    def call(address: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [word] * len(arguments))
        return b.call(b.inttoptr(address, kind.as_pointer()), arguments)

    def succeeds(name: str, *arguments: Any) -> Any:
        return b.icmp_signed("==", call(word(_in_libc(name)), *arguments), ir.IntType(32)(0))

    @contextlib.contextmanager
    def counting(first: Any, stop: Any) -> Iterator[Any]:
        before, (test, body, end) = b.block, (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        (number := b.phi(word)).add_incoming(first, before)
        b.cbranch(b.icmp_signed("<", number, stop), body, end)
        b.position_at_end(body)
        yield number
        number.add_incoming(b.add(number, word(1)), b.block)
        b.branch(test)
        b.position_at_end(end)

    def fields(crew: Any, number: Any) -> Any:
        start = b.add(crew, b.mul(b.urem(number, word(_RING_TASKS)), word(8 * _TASK_WORDS)))
        return Task(*(at(start, _RING + field) for field in range(_TASK_WORDS)))

    def take(crew: Any) -> None:
        task = fields(crew, b.atomic_rmw("add", at(crew, _TAKEN), word(1), "acq_rel"))
        function, x, y, z, times, x_step, y_step = map(b.load, task[:-1])
        with counting(word(0), times) as time:
            call(function, b.add(x, b.mul(time, x_step)), b.add(y, b.mul(time, y_step)), z)
        b.store_atomic(word(1), task.done, "release", 8)

    def take_or_yield(crew: Any) -> None:
        with b.if_else(succeeds("sem_trywait", crew)) as (then, otherwise):
            with then:
                take(crew)
            with otherwise:
                succeeds("sched_yield")

    crew, _, _ = begin("serve")
    with counting(word(0), word(2**63 - 1)), b.if_then(succeeds("sem_wait", crew)):
        take(crew)
        with counting(word(0), word(_POLLS)):
            take_or_yield(crew)
    b.ret_void()

    crew, count, _ = begin("post")
    b.store(b.add(b.load(at(crew, _POSTED)), count), at(crew, _POSTED))
    with counting(word(0), count):
        succeeds("sem_post", crew)
    b.ret_void()

    crew, ticket, _ = begin("wait")
    with counting(b.load(at(crew, _FINISHED)), ticket) as number:
        b.branch(again := b.append_basic_block())
        b.position_at_end(again)
        done = b.load_atomic(fields(crew, number).done, "acquire", 8)
        idle, end = b.append_basic_block(), b.append_basic_block()
        b.cbranch(b.trunc(done, ir.IntType(1)), end, idle)
        b.position_at_end(idle)
        take_or_yield(crew)
        b.branch(again)
        b.position_at_end(end)
        b.store(b.add(number, word(1)), at(crew, _FINISHED))
    b.ret_void()
    return module
