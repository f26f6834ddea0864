"""The thread pool's shared memory, and the native code that its workers and callers run on it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ptxexpr.util import forks

MAX_THREADS = 1024  # of one call, and so the tasks that a queue's ring must hold
_MAX_WORKERS = 2 * MAX_THREADS  # with those that pipelines add
_MAX_QUEUES = 32  # callers beyond so many at once work alone
_POLLS = 2000  # before an idle thread sleeps; they take about as long as waking it would
_SLEEP_MICROSECONDS = 20_000  # after which a waiting caller returns to Python, to handle signals

WORD = ctypes.c_int64
_NATIVE_FUNCTION = ctypes.CFUNCTYPE(None, WORD, WORD, WORD)


class Task(NamedTuple):
    """Calls the native `function(a, b, c)` so many `times`, adding the steps to `a` and `b`."""

    function: int  # the address of a void(int64, int64, int64)
    a: int
    b: int = 0
    c: int = 0
    times: int = 1
    a_step: int = 0
    b_step: int = 0

    def bound(self) -> Callable[[], None]:
        """Return what runs a task of one call with no Python code."""
        assert self.times == 1
        return functools.partial(_NATIVE_FUNCTION(self.function), *map(WORD, self[1:4]))

    def run(self) -> None:
        """Run the task on this thread, without the GIL."""
        function = _NATIVE_FUNCTION(self.function)
        for time in range(self.times):
            function(self.a + time * self.a_step, self.b + time * self.b_step, self.c)


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Parker(ctypes.Structure):
    _fields_ = (
        ("asleep", WORD),  # any other thread that clears this must release the lock
        ("lock", WORD),  # a PyThread_type_lock, which is held but for a wake-up
    )


class _Slot(ctypes.Structure):
    _fields_ = tuple((name, WORD) for name in (*Task._fields, "done"))


class Queue(ctypes.Structure):
    _fields_ = (
        ("submitted", WORD),  # this and the next three count tasks, and only ever grow
        ("claimed", WORD),
        ("completed", WORD),  # in any order
        ("retired", WORD),  # in order, once the owner has seen that they are done
        ("owned", WORD),
        ("max_running", WORD),
        ("reserved", WORD),  # the workers that its tasks may block
        ("skips", WORD),  # whether tasks are completed without being run
        ("has_callbacks", WORD),  # which the owner never runs, as they drop a KeyboardInterrupt
        ("parker", _Parker),  # the owner's
        ("ring", _Slot * MAX_THREADS),
    )


class Pool(ctypes.Structure):
    _fields_ = (
        ("acquire_lock", WORD),  # this and the next two are the addresses of C functions
        ("release_lock", WORD),
        ("yield_core", WORD),
        ("submissions", WORD),  # a count, which idle workers watch
        ("workers", WORD),
        ("parkers", _Parker * _MAX_WORKERS),
        ("queues", Queue * _MAX_QUEUES),
    )

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    def grow(self, threads: int) -> bool:
        """Start the workers that are missing, for `threads` and for blocking tasks, if possible."""
        wanted = threads - 1 + sum(queue.reserved for queue in self.queues if queue.owned)
        if self.workers < wanted:
            forks.shielded(lambda: self._start_workers(min(wanted, _MAX_WORKERS)))
        return bool(self.workers >= wanted)

    def _start_workers(self, total: int) -> None:
        with contextlib.suppress(RuntimeError):  # at exit, or at the system's limit on threads
            for index in range(self.workers, total):
                self.parkers[index].lock = _new_held_lock()
                threading.Thread(None, self._serve, "ptxexpr", [index], daemon=True).start()
                self.workers += 1

    def _serve(self, index: int) -> None:
        native("serve")(self.address, ctypes.addressof(self.parkers[index]), 0)


def new_pool() -> Pool:
    """Compile the native code, and make a pool that has no workers yet."""
    for name in "serve", "acquire", "submit", "wait", "release":
        native(name)
    # CPython's locks are portable, and need no GIL.
    locks = ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.pythonapi.PyThread_release_lock
    library, name = ("kernel32", "SwitchToThread") if os.name == "nt" else (None, "sched_yield")
    pool = Pool(*map(address_of_function, (*locks, ctypes.CDLL(library)[name])))
    for queue in pool.queues:
        queue.parker.lock = _new_held_lock()
    return pool


def _new_held_lock() -> int:
    if not (lock := ctypes.PYFUNCTYPE(WORD)(("PyThread_allocate_lock", ctypes.pythonapi))()):
        raise MemoryError
    ctypes.PYFUNCTYPE(None, WORD, WORD)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return int(lock)


@functools.cache
def native(name: str) -> Callable[[int, int, int], None]:
    """Compile a method of `_Emitter`, to a function of the pool's address and two more words."""
    compiler, ir = forks.load("ptxexpr.jit.compiler"), forks.load("llvmlite.ir")

    def emit(builder: Any, pool: Any, *arguments: Any) -> None:
        getattr(_Emitter(ir, builder, pool), name)(*arguments)

    return _NATIVE_FUNCTION(compiler.compile_emitted(emit, [ir.IntType(64)] * 3))


class _Emitter:
    """Emits the pool's native code. Every value is a 64-bit word, and every access is `seq_cst`.

    A `handle` is the address of a word that holds the address of the caller's queue, or 0.
    """

    def __init__(self, ir: Any, builder: Any, pool: Any) -> None:
        self.ir, self.b, self.pool, self.word = ir, builder, pool, ir.IntType(64)

    def serve(self, parker: Any, _: Any) -> None:
        """Emit a worker's endless loop: drain every queue, then wait for a submission."""
        with self.while_(lambda: self.is_set(self.word(1))):
            seen = self.load(self.pool, Pool.submissions)
            with self.each(Pool.queues, Queue, self.word(_MAX_QUEUES)) as queue:
                self.drain(queue, lambda: self.load(queue, Queue.submitted))
            self.park(parker, lambda: self.less(seen, self.load(self.pool, Pool.submissions)), -1)

    def acquire(self, handle: Any, _: Any) -> None:
        """Emit code that gives the handle the first queue that has no owner, if there is one."""
        b, queues = self.b, self.each(Pool.queues, Queue, self.word(_MAX_QUEUES))
        with queues as queue, b.if_then(b.not_(self.is_set(self.swap(1, queue, Queue.owned)))):
            b.store(queue, self.pointer(handle))
            b.ret_void()

    def submit(self, handle: Any, count: Any) -> None:
        """Emit code that publishes `count` tasks of the ring, and wakes a worker for each."""
        b, woken = self.b, self.counter()
        self.add(count, self.load(handle), Queue.submitted)
        self.add(self.word(1), self.pool, Pool.submissions)
        parkers = self.each(Pool.parkers, _Parker, self.load(self.pool, Pool.workers))
        with parkers as parker, b.if_then(self.less(b.load(woken), count)):
            b.store(b.add(b.load(woken), b.zext(self.unpark(parker), self.word)), woken)

    def wait(self, handle: Any, ticket: Any) -> None:
        """Emit code that helps with and retires the tasks up to a ticket's, or stops at a sleep."""
        b, queue = self.b, self.load(handle)

        def oldest_is_done() -> Any:
            slot = self.slot(queue, self.load(queue, Queue.retired))
            return self.is_set(self.load(slot, _Slot.done))

        def can_retire() -> Any:
            return b.and_(self.less(self.load(queue, Queue.retired), ticket), oldest_is_done())

        is_native = b.not_(self.is_set(self.load(queue, Queue.has_callbacks)))
        with b.if_then(b.or_(is_native, self.is_set(self.load(queue, Queue.skips)))):
            self.drain(queue, lambda: ticket)
        self.park(self.field(queue, Queue.parker), oldest_is_done, _SLEEP_MICROSECONDS)
        with self.while_(can_retire):
            self.add(self.word(1), queue, Queue.retired)
            with b.if_then(self.less(self.load(queue, Queue.retired), ticket)):
                self.poll(oldest_is_done)

    def release(self, handle: Any, _: Any) -> None:
        """Emit code that skips the unclaimed tasks, joins the others and frees the queue."""
        with self.b.if_then(self.is_set(queue := self.load(handle))):
            self.swap(1, queue, Queue.skips)
            submitted = self.load(queue, Queue.submitted)
            with self.while_(lambda: self.less(self.load(queue, Queue.retired), submitted)):
                self.wait(handle, submitted)
            self.swap(0, handle)
            self.swap(0, queue, Queue.owned)

    def drain(self, queue: Any, stop: Callable[[], Any]) -> None:
        """Emit a loop that claims and runs tasks below `stop`, while few enough are running."""
        b, one = self.b, self.word(1)

        def can_claim() -> Any:
            exists = self.less(number := self.load(queue, Queue.claimed), stop())
            running = b.sub(number, self.load(queue, Queue.completed))
            has_room = self.less(running, self.load(queue, Queue.max_running))
            b.store(number, candidate)
            return b.and_(exists, has_room)

        candidate, claimed = self.counter(), self.pointer(queue, Queue.claimed)
        with self.while_(can_claim):
            slot = self.slot(queue, number := b.load(candidate))
            exchange = b.cmpxchg(claimed, number, b.add(number, one), "seq_cst")
            with b.if_then(b.extract_value(exchange, 1)):
                task = Task._make(self.load(slot, getattr(_Slot, name)) for name in Task._fields)
                skips = self.is_set(self.load(queue, Queue.skips))
                with self.for_(b.select(skips, self.word(0), task.times)) as time:
                    first = b.add(task.a, b.mul(time, task.a_step))
                    self.call(task.function, first, b.add(task.b, b.mul(time, task.b_step)), task.c)
                self.add(one, queue, Queue.completed)
                self.swap(1, slot, _Slot.done)
                self.unpark(self.field(queue, Queue.parker))

    def poll(self, is_ready: Callable[[], Any]) -> None:
        """Emit a loop that yields the core until `is_ready`, for at most `_POLLS` times."""
        b, polls, limit = self.b, self.counter(), self.word(_POLLS)
        with self.while_(lambda: b.and_(b.not_(is_ready()), self.less(b.load(polls), limit))):
            self.call(self.load(self.pool, Pool.yield_core))
            self.increment(polls)

    def park(self, parker: Any, is_ready: Callable[[], Any], microseconds: int) -> None:
        """Emit polls and then a sleep, until `is_ready`, a wake-up or the timeout (-1 is none)."""
        b, woken, lock = self.b, self.counter(), self.load(parker, _Parker.lock)
        acquire = functools.partial(self.call, self.load(self.pool, Pool.acquire_lock), lock)
        self.poll(is_ready)
        with b.if_then(b.not_(is_ready())):
            self.swap(1, parker, _Parker.asleep)
            with b.if_then(b.not_(is_ready())):  # again after the flag, so that no wake-up is lost
                b.store(acquire(self.word(microseconds), self.word(0)), woken)
            was_asleep = self.swap(0, parker, _Parker.asleep)
            with b.if_then(b.not_(self.is_set(b.or_(was_asleep, b.load(woken))))):
                acquire(self.word(-1), self.word(0))  # consumes a wake-up that came too late

    def unpark(self, parker: Any) -> Any:
        """Emit a wake-up; return whether the thread was asleep."""
        with self.b.if_then(was_asleep := self.is_set(self.swap(0, parker, _Parker.asleep))):
            self.call(self.load(self.pool, Pool.release_lock), self.load(parker, _Parker.lock))
        return was_asleep

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Any]) -> Iterator[None]:
        self.b.branch(test := self.b.append_basic_block())
        self.b.position_at_end(test)
        with self.b.if_then(condition()):
            yield
            self.b.branch(test)

    @contextlib.contextmanager
    def for_(self, count: Any) -> Iterator[Any]:
        index = self.counter()
        with self.while_(lambda: self.less(self.b.load(index), count)):
            yield self.increment(index)

    @contextlib.contextmanager
    def each(self, array: Any, kind: Any, count: Any) -> Iterator[Any]:
        """Emit a loop over the addresses of the first elements of one of the pool's arrays."""
        with self.for_(count) as index:
            yield self.element(self.field(self.pool, array), kind, index)

    def counter(self) -> Any:
        """Emit a local variable that starts at 0."""
        with self.b.goto_entry_block():
            variable = self.b.alloca(self.word)
        self.b.store(self.word(0), variable)
        return variable

    def increment(self, variable: Any) -> Any:
        self.b.store(self.b.add(old := self.b.load(variable), self.word(1)), variable)
        return old

    def field(self, base: Any, field: Any) -> Any:
        return self.b.add(base, self.word(field.offset if field else 0))

    def element(self, array: Any, kind: Any, index: Any) -> Any:
        return self.b.add(array, self.b.mul(index, self.word(ctypes.sizeof(kind))))

    def slot(self, queue: Any, number: Any) -> Any:
        index = self.b.urem(number, self.word(MAX_THREADS))
        return self.element(self.field(queue, Queue.ring), _Slot, index)

    def pointer(self, base: Any, field: Any = None) -> Any:
        return self.b.inttoptr(self.field(base, field), self.word.as_pointer())

    def load(self, base: Any, field: Any = None) -> Any:
        return self.b.load_atomic(self.pointer(base, field), "seq_cst", 8)

    def swap(self, value: int, base: Any, field: Any = None) -> Any:
        return self.b.atomic_rmw("xchg", self.pointer(base, field), self.word(value), "seq_cst")

    def add(self, value: Any, base: Any, field: Any) -> None:
        self.b.atomic_rmw("add", self.pointer(base, field), value, "seq_cst")

    def call(self, address: Any, *arguments: Any) -> Any:
        """Emit a call of a C function of words; return its `int` result as a word."""
        kind = self.ir.FunctionType(self.ir.IntType(32), [self.word] * len(arguments))
        result = self.b.call(self.b.inttoptr(address, kind.as_pointer()), arguments)
        return self.b.zext(result, self.word)

    def less(self, left: Any, right: Any) -> Any:
        return self.b.icmp_signed("<", left, right)

    def is_set(self, value: Any) -> Any:
        return self.b.icmp_signed("!=", value, self.word(0))
