"""The process's one thread pool, which runs native tasks and Python callables.

A Python thread must win the GIL to start a task and again to end it. In a virtual machine each of
those hand-overs takes up to 0.1 ms, as long as copying a megabyte. So the workers stay in a small
native loop, and take the GIL only for a task that is a Python callable.

Every parallel call is a `fork_join`. It owns a queue for its duration, and the workers steal from
all the queues. The caller does whatever no worker has started, so calls may nest or come from many
threads at once, and they still finish where no thread can be started, as at interpreter exit.

A signal's handler may raise anywhere in the caller's Python code. So the caller takes no lock, each
change to the shared state is one native call, and so is the cancel and join that ends a call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ptxexpr.util import forks

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 1024  # of one call, and so the tasks that a queue's ring must hold
_MAX_WORKERS = 2 * _MAX_THREADS  # with those that pipelines add
_MAX_QUEUES = 32  # callers beyond so many at once work alone
_POLLS = 2000  # before an idle thread sleeps; they take about as long as waking it would
_SLEEP_MICROSECONDS = 20_000  # after which a waiting caller returns to Python, to handle signals

_WORD = ctypes.c_int64
_NATIVE_FUNCTION = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)


class _Current(threading.local):
    group: TaskGroup | None = None  # whose Python task this thread is running, if it is a worker


_current = _Current()


@functools.cache
def thread_count() -> int:
    """Return how many threads one call may compute on, the caller among them."""
    for name in "PTXEXPR_NUM_THREADS", "NUMBA_NUM_THREADS":
        if (given := os.environ.get(name, "")).isdecimal() and int(given):
            return min(int(given), _MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def parallel_for(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function(item)` for each item, computed by the workers and by this thread.

    `function` should release the GIL. An error or an interrupt cancels the calls that have not
    started, and is raised once the others have returned.
    """
    if len(items) == 1:
        return [function(items[0])]
    results: dict[int, R] = {}
    indices, threads = iter(range(len(items))), min(thread_count(), len(items))

    def drain(group: TaskGroup) -> None:
        while not group.cancelled and (index := next(indices, None)) is not None:
            check_cancelled()
            results[index] = function(items[index])

    def body(group: TaskGroup) -> None:
        for _ in range(threads - 1):
            group._submit_python(lambda: drain(group))
        drain(group)
        if group._queue is not None:
            group._queue.skips = True  # as a task that has not started would find nothing to do

    fork_join(body, threads=threads)
    return [results[index] for index in range(len(items))]


def pipeline(
    function: Callable[[T], R], items: Iterable[T], collect: Callable[[R], object], threads: int
) -> None:
    """Call `collect(function(item))` for each item in order, with `function` on the workers.

    `function` may block, as on a GPU: `threads` calls run at once, whatever `thread_count` is.
    """

    def body(group: TaskGroup) -> None:
        pending: list[tuple[int, list[R]]] = []  # each call's ticket, and a cell for its result

        def submit(item: T, cell: list[R]) -> None:
            pending.append((group._submit_python(lambda: cell.append(function(item))), cell))

        def collect_all_but(count: int) -> None:
            while len(pending) > count:
                ticket, cell = pending.pop(0)
                group.wait(ticket)
                collect(cell.pop())

        for item in items:
            submit(item, [])
            collect_all_but(threads)
        collect_all_but(0)

    fork_join(body, threads=threads, blocking=True)


def fork_join(
    body: Callable[[TaskGroup], object], *, threads: int = _MAX_THREADS, blocking: bool = False
) -> None:
    """Call `body(group)`, and wait for the tasks that it submits, of which `threads` run at once.

    However this ends, no task is running afterwards. That is why it is no context manager, whose
    `__exit__` an interrupt can skip. For `blocking` tasks, the pool grows by `threads` workers.
    """
    group, threads = TaskGroup(), threads if blocking else min(threads, thread_count())
    # Once the interpreter is finalizing, a worker that asks for the GIL never gets it.
    if threads < (1 if blocking else 2) or sys.is_finalizing():
        body(group)
        return
    if not _pools:
        forks.shielded(_start_pool)
    release = functools.partial(_compiled("release"), _pools[0].address, group._handle, 0)
    try:
        group._open(_pools[0], threads, blocking)
        body(group)
        group.wait()
        release()
    except BaseException:
        # CPython handles signals at calls and loops, so a second one cannot come before the join.
        group.cancelled = True
        release()
        group._errors.clear()  # or their frames, and the memory in those, would be in a cycle
        raise
    finally:
        group._memory.clear()


def check_cancelled() -> None:
    """Raise if this thread is a worker whose caller has failed or been interrupted.

    Only the main thread sees Ctrl-C, so a Python task that runs for long calls this now and then.
    """
    group = _current.group
    while group is not None:
        if group.cancelled:
            raise _Cancelled
        group = group._parent


class _Cancelled(BaseException):
    """Unwinds a worker's task. Its caller raises the error that caused this instead."""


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
        return functools.partial(_NATIVE_FUNCTION(self.function), *map(_WORD, self[1:4]))

    def run(self) -> None:
        """Run the task on this thread, without the GIL."""
        function = _NATIVE_FUNCTION(self.function)
        for time in range(self.times):
            function(self.a + time * self.a_step, self.b + time * self.b_step, self.c)


class TaskGroup:
    """Holds the tasks of one `fork_join`. Without a queue, it runs each as it is submitted."""

    def __init__(self) -> None:
        self.cancelled = False
        self._parent = _current.group
        self._queue: _Queue | None = None
        self._queue_address = _WORD()  # which native code sets, and clears on release
        self._handle = ctypes.addressof(self._queue_address)
        self._errors: list[BaseException] = []
        self._memory: dict[int, object] = {}  # by the index in the ring of its last task

    @property
    def is_parallel(self) -> bool:
        return self._queue is not None

    def submit(self, tasks: Sequence[Task], memory: object) -> int:
        """Queue a few tasks, and keep `memory` alive while they may run. Return their ticket."""
        if (queue := self._queue) is None or not tasks:
            for task in tasks:
                task.run()
            return 0
        ticket: int = queue.submitted + len(tasks)
        assert len(tasks) <= _MAX_THREADS
        self.wait(ticket - _MAX_THREADS)  # for room in the ring
        self._memory[ticket % _MAX_THREADS] = memory
        for number, task in enumerate(tasks, queue.submitted):
            queue.ring[number % _MAX_THREADS] = (*task, False)
        _compiled("submit")(self._pool.address, self._handle, len(tasks))
        return ticket

    def wait(self, ticket: int | None = None) -> None:
        """Wait for the tasks up to a ticket's, or for all. Raise the first error of any."""
        if (queue := self._queue) is not None:
            ticket = queue.submitted if ticket is None else ticket
            while queue.retired < ticket and not self._errors:
                check_cancelled()
                _compiled("wait")(self._pool.address, self._handle, ticket)
        if self._errors:
            raise self._errors[0]

    def _open(self, pool: _Pool, threads: int, blocking: bool) -> None:
        """Take a free queue, if there is one and it can have its workers."""
        self._pool = pool
        _compiled("acquire")(pool.address, self._handle, 0)
        if self._queue_address:
            queue = _Queue.from_address(self._queue_address.value)
            queue.max_running, queue.reserved = threads, threads * blocking
            queue.skips = queue.has_callbacks = False
            if not blocking or pool.grow():
                self._queue = queue

    def _submit_python(self, function: Callable[[], object]) -> int:
        if self._queue is None:
            function()
            return 0
        self._queue.has_callbacks, call = True, (self, function)
        return self.submit([Task(_CALL_PYTHON, id(call))], call)


def _call_python(call: tuple[TaskGroup, Callable[[], object]], _b: int, _c: int) -> None:
    group, function = call
    _current.group = group
    try:
        check_cancelled()
        function()
    except BaseException as error:
        group._errors.append(error)
        group.cancelled = True
    _current.group = None


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.py_object, _WORD, _WORD)(_call_python)
_CALL_PYTHON = address_of_function(_CALLBACK)


class _Parker(ctypes.Structure):
    _fields_ = (
        ("asleep", _WORD),  # any other thread that clears this must release the lock
        ("lock", _WORD),  # a PyThread_type_lock, which is held but for a wake-up
    )


class _Slot(ctypes.Structure):
    _fields_ = tuple((name, _WORD) for name in (*Task._fields, "done"))


class _Queue(ctypes.Structure):
    _fields_ = (
        ("submitted", _WORD),  # this and the next three count tasks, and only ever grow
        ("claimed", _WORD),
        ("completed", _WORD),  # in any order
        ("retired", _WORD),  # in order, once the owner has seen that they are done
        ("owned", _WORD),
        ("max_running", _WORD),
        ("reserved", _WORD),  # the workers that its tasks may block
        ("skips", _WORD),  # whether tasks are completed without being run
        ("has_callbacks", _WORD),  # which the owner never runs, as they drop a KeyboardInterrupt
        ("parker", _Parker),  # the owner's
        ("ring", _Slot * _MAX_THREADS),
    )


class _Pool(ctypes.Structure):
    _fields_ = (
        ("acquire_lock", _WORD),  # this and the next two are the addresses of C functions
        ("release_lock", _WORD),
        ("yield_core", _WORD),
        ("submissions", _WORD),  # a count, which idle workers watch
        ("workers", _WORD),
        ("parkers", _Parker * _MAX_WORKERS),
        ("queues", _Queue * _MAX_QUEUES),
    )

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    def grow(self) -> bool:
        """Start the workers that are missing, for the cores and for blocking tasks, if possible."""
        wanted = thread_count() - 1 + sum(queue.reserved for queue in self.queues if queue.owned)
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
        _compiled("serve")(self.address, ctypes.addressof(self.parkers[index]), 0)


_pools: list[_Pool] = []  # the one, once it has started
forks.in_child(_pools.clear)  # a child has none of the threads


def _start_pool() -> None:
    if _pools:
        return
    for name in "serve", "acquire", "submit", "wait", "release":
        _compiled(name)
    # CPython's locks are portable, and need no GIL.
    locks = ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.pythonapi.PyThread_release_lock
    library, name = ("kernel32", "SwitchToThread") if os.name == "nt" else (None, "sched_yield")
    pool = _Pool(*map(address_of_function, (*locks, ctypes.CDLL(library)[name])))
    for queue in pool.queues:
        queue.parker.lock = _new_held_lock()
    pool.grow()
    _pools.append(pool)


def _new_held_lock() -> int:
    if not (lock := ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))()):
        raise MemoryError
    ctypes.PYFUNCTYPE(None, _WORD, _WORD)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return int(lock)


@functools.cache
def _compiled(name: str) -> Callable[[int, int, int], None]:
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
            seen = self.load(self.pool, _Pool.submissions)
            with self.each(_Pool.queues, _Queue, self.word(_MAX_QUEUES)) as queue:
                self.drain(queue, lambda: self.load(queue, _Queue.submitted))
            self.park(parker, lambda: self.less(seen, self.load(self.pool, _Pool.submissions)), -1)

    def acquire(self, handle: Any, _: Any) -> None:
        """Emit code that gives the handle the first queue that has no owner, if there is one."""
        b, queues = self.b, self.each(_Pool.queues, _Queue, self.word(_MAX_QUEUES))
        with queues as queue, b.if_then(b.not_(self.is_set(self.swap(1, queue, _Queue.owned)))):
            b.store(queue, self.pointer(handle))
            b.ret_void()

    def submit(self, handle: Any, count: Any) -> None:
        """Emit code that publishes `count` tasks of the ring, and wakes a worker for each."""
        b, woken = self.b, self.counter()
        self.add(count, self.load(handle), _Queue.submitted)
        self.add(self.word(1), self.pool, _Pool.submissions)
        parkers = self.each(_Pool.parkers, _Parker, self.load(self.pool, _Pool.workers))
        with parkers as parker, b.if_then(self.less(b.load(woken), count)):
            b.store(b.add(b.load(woken), b.zext(self.unpark(parker), self.word)), woken)

    def wait(self, handle: Any, ticket: Any) -> None:
        """Emit code that helps with and retires the tasks up to a ticket's, or stops at a sleep."""
        b, queue = self.b, self.load(handle)

        def oldest_is_done() -> Any:
            slot = self.slot(queue, self.load(queue, _Queue.retired))
            return self.is_set(self.load(slot, _Slot.done))

        def can_retire() -> Any:
            return b.and_(self.less(self.load(queue, _Queue.retired), ticket), oldest_is_done())

        is_native = b.not_(self.is_set(self.load(queue, _Queue.has_callbacks)))
        with b.if_then(b.or_(is_native, self.is_set(self.load(queue, _Queue.skips)))):
            self.drain(queue, lambda: ticket)
        self.park(self.field(queue, _Queue.parker), oldest_is_done, _SLEEP_MICROSECONDS)
        with self.while_(can_retire):
            self.add(self.word(1), queue, _Queue.retired)
            with b.if_then(self.less(self.load(queue, _Queue.retired), ticket)):
                self.poll(oldest_is_done)

    def release(self, handle: Any, _: Any) -> None:
        """Emit code that skips the unclaimed tasks, joins the others and frees the queue."""
        with self.b.if_then(self.is_set(queue := self.load(handle))):
            self.swap(1, queue, _Queue.skips)
            submitted = self.load(queue, _Queue.submitted)
            with self.while_(lambda: self.less(self.load(queue, _Queue.retired), submitted)):
                self.wait(handle, submitted)
            self.swap(0, handle)
            self.swap(0, queue, _Queue.owned)

    def drain(self, queue: Any, stop: Callable[[], Any]) -> None:
        """Emit a loop that claims and runs tasks below `stop`, while few enough are running."""
        b, one = self.b, self.word(1)

        def can_claim() -> Any:
            exists = self.less(number := self.load(queue, _Queue.claimed), stop())
            running = b.sub(number, self.load(queue, _Queue.completed))
            has_room = self.less(running, self.load(queue, _Queue.max_running))
            b.store(number, candidate)
            return b.and_(exists, has_room)

        candidate, claimed = self.counter(), self.pointer(queue, _Queue.claimed)
        with self.while_(can_claim):
            slot = self.slot(queue, number := b.load(candidate))
            exchange = b.cmpxchg(claimed, number, b.add(number, one), "seq_cst")
            with b.if_then(b.extract_value(exchange, 1)):
                task = Task._make(self.load(slot, getattr(_Slot, name)) for name in Task._fields)
                skips = self.is_set(self.load(queue, _Queue.skips))
                with self.for_(b.select(skips, self.word(0), task.times)) as time:
                    first = b.add(task.a, b.mul(time, task.a_step))
                    self.call(task.function, first, b.add(task.b, b.mul(time, task.b_step)), task.c)
                self.add(one, queue, _Queue.completed)
                self.swap(1, slot, _Slot.done)
                self.unpark(self.field(queue, _Queue.parker))

    def poll(self, is_ready: Callable[[], Any]) -> None:
        """Emit a loop that yields the core until `is_ready`, for at most `_POLLS` times."""
        b, polls, limit = self.b, self.counter(), self.word(_POLLS)
        with self.while_(lambda: b.and_(b.not_(is_ready()), self.less(b.load(polls), limit))):
            self.call(self.load(self.pool, _Pool.yield_core))
            self.increment(polls)

    def park(self, parker: Any, is_ready: Callable[[], Any], microseconds: int) -> None:
        """Emit polls and then a sleep, until `is_ready`, a wake-up or the timeout (-1 is none)."""
        b, woken, lock = self.b, self.counter(), self.load(parker, _Parker.lock)
        acquire = functools.partial(self.call, self.load(self.pool, _Pool.acquire_lock), lock)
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
            self.call(self.load(self.pool, _Pool.release_lock), self.load(parker, _Parker.lock))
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
        index = self.b.urem(number, self.word(_MAX_THREADS))
        return self.element(self.field(queue, _Queue.ring), _Slot, index)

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
