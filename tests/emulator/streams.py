"""Emulates streams, events and graphs, with the driver's rules for what a capture forbids.

Every stream is as slow as it may be: its work is done only when something waits for that work.
"""

import collections
import ctypes
import itertools
import threading
from dataclasses import dataclass, field

from cuda.bindings import driver as real

from tests.emulator.memory import Fault

LEGACY = 1
STATUS, MODE = real.CUstreamCaptureStatus, real.CUstreamCaptureMode
GLOBAL, RELAXED = MODE.CU_STREAM_CAPTURE_MODE_GLOBAL, MODE.CU_STREAM_CAPTURE_MODE_RELAXED


class Refusal(Exception):
    """Makes a call return the status CUDA_ERROR_<name>."""

    def __init__(self, name):
        self.status = getattr(real.CUresult, f"CUDA_ERROR_{name}")


@dataclass(eq=False)
class Stream:
    number: int
    context: int
    blocking: bool  # whether it and the legacy stream wait for each other
    memory: object = field(default_factory=ctypes.c_int)  # which its handle points to
    queue: collections.deque = field(default_factory=collections.deque)
    started: int = 0  # how many items have left the queue
    stalled_at: int | None = None  # the host must not wait for this item
    capture: object = None
    destroyed: bool = False

    def mark(self):
        return self, self.started + len(self.queue)


@dataclass(eq=False)
class Graph:
    number: int
    mode: object = None
    thread: int = 0
    origin: Stream | None = None
    nodes: list = field(default_factory=list)  # in an order that respects every edge
    events: list = field(default_factory=list)  # that each launch records: (nodes before, event)
    modules: set = field(default_factory=set)
    objects: list = field(default_factory=list)
    unjoined: set = field(default_factory=set)
    invalidated: bool = False


@dataclass(eq=False)
class UserObject:
    destroy: object
    references: int


def run_until(stream, count):
    while stream.started < count:
        if stream.started == stream.stalled_at:
            raise Fault("the host waits for a stream that is busy")
        stream.started += 1
        stream.queue.popleft()()


class Streams:
    def __init__(self):
        self.waits = 0  # how many calls could have blocked the host
        self.streams = {LEGACY: Stream(0, 0, False)}
        self.events = {}  # handle -> (stream, count), or (graph, stream) if it was captured
        self._captures = []
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    def finish(self):
        """Let the GPU catch up, as it would in time. This is no wait by the host."""
        for stream in list(self.streams.values()):
            run_until(*stream.mark())

    def _stream(self, handle):
        stream = self.streams[LEGACY if int(handle) < 3 else int(handle)]
        if stream.destroyed:
            raise Fault("a stream is used after it was destroyed")
        return stream

    def _invalidate(self, graphs, name="STREAM_CAPTURE_UNSUPPORTED"):
        for graph in graphs:
            graph.invalidated = True
        if graphs:
            raise Refusal(name)

    def _unsafe(self):
        """Refuse a call that this thread's capture mode forbids."""
        mode, me = getattr(self._thread, "mode", GLOBAL), threading.get_ident()
        own = [g for g in self._captures if g.thread == me and g.mode != RELAXED]
        others = [g for g in self._captures if g.mode == GLOBAL == mode]
        self._invalidate([] if mode == RELAXED else own + others)

    def _blocking_captures(self):
        return [s.capture for s in self.streams.values() if s.blocking and s.capture]

    def _mark(self, stream):
        """Return the end of a stream's work, with what the legacy stream's rules put before it."""
        legacy = self.streams[LEGACY]
        if stream is legacy:
            self._invalidate(self._blocking_captures(), "STREAM_CAPTURE_IMPLICIT")
            before = [each for each in self.streams.values() if each.blocking]
        else:
            before = [legacy] if stream.blocking else []
        for mark in [each.mark() for each in before if each.queue]:
            stream.queue.append(lambda mark=mark: run_until(*mark))
        return stream.mark()

    def _enqueue(self, handle, work):
        if graph := (stream := self._stream(handle)).capture:
            self._invalidate([graph] * graph.invalidated, "STREAM_CAPTURE_INVALIDATED")
            graph.nodes.append(work)
            graph.unjoined.add(stream)
        else:
            self._mark(stream)
            stream.queue.append(work)

    def _cuCtxSynchronize(self):
        self._invalidate(self._captures)
        self.waits += 1
        self.finish()

    def _cuStreamCreate(self, flags):
        stream = Stream(next(self._numbers), self.contexts[-1], not flags)
        self.streams[handle := ctypes.addressof(stream.memory)] = stream
        return handle

    def _cuStreamDestroy(self, handle):
        self._stream(handle).destroyed = True

    def _cuStreamGetCtx(self, handle):
        return self._stream(handle).context or self.contexts[-1]

    def _cuStreamGetId(self, handle):
        stream = self._stream(handle)
        self._invalidate([stream.capture] if stream.capture else [])
        return stream.number

    def _cuStreamSynchronize(self, handle):
        stream = self._stream(handle)
        self._invalidate([stream.capture] if stream.capture else [])
        self._unsafe()
        self.waits += 1
        run_until(*self._mark(stream))

    def _cuEventCreate(self, flags):
        self.events[handle := next(self._numbers)] = self.streams[LEGACY], 0
        return handle

    def _cuEventDestroy(self, event):
        del self.events[event]

    def _cuEventRecord(self, event, handle):
        assert event in self.events
        stream = self._stream(handle)
        self.events[event] = (stream.capture, stream) if stream.capture else self._mark(stream)

    def _cuEventRecordWithFlags(self, event, handle, flags):
        if not flags:
            return self._cuEventRecord(event, handle)
        if not (graph := self._stream(handle).capture):
            raise Refusal("ILLEGAL_STATE")
        self._enqueue(handle, lambda: None)
        return graph.events.append((len(graph.nodes), event))

    def _uncaptured(self, event):
        if isinstance(graph := self.events[event][0], Graph):
            self._invalidate([graph], "CAPTURED_EVENT")
        self._unsafe()
        return self.events[event]

    def _cuEventQuery(self, event):
        stream, count = self._uncaptured(event)
        if stream.started < count:
            raise Refusal("NOT_READY")

    def _cuEventSynchronize(self, event):
        self.waits += 1
        run_until(*self._uncaptured(event))

    def _cuStreamWaitEvent(self, handle, event, flags):
        assert not flags
        stream, (source, where) = self._stream(handle), self.events[event]
        if not isinstance(source, Graph):
            self._invalidate([stream.capture] if stream.capture else [], "STREAM_CAPTURE_ISOLATION")
            self._enqueue(handle, lambda: run_until(source, where))
        elif source not in self._captures:
            raise Refusal("INVALID_VALUE")
        elif stream is self.streams[LEGACY]:
            self._invalidate([source], "STREAM_CAPTURE_IMPLICIT")
        elif stream.capture not in (None, source):
            self._invalidate([source, stream.capture], "STREAM_CAPTURE_MERGE")
        else:
            stream.capture = source
            source.unjoined = source.unjoined - {where} | {stream}

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", GLOBAL), mode
        return before

    def _cuStreamBeginCapture(self, handle, mode):
        if (stream := self._stream(handle)).capture or stream is self.streams[LEGACY]:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        stream.capture = Graph(next(self._numbers), mode, threading.get_ident(), stream)
        self._captures.append(stream.capture)

    def _cuStreamIsCapturing(self, handle):
        if (stream := self._stream(handle)) is self.streams[LEGACY] and self._blocking_captures():
            raise Refusal("STREAM_CAPTURE_IMPLICIT")
        return STATUS(0 if not stream.capture else 2 if stream.capture.invalidated else 1)

    def _cuStreamGetCaptureInfo(self, handle):
        graph = self._stream(handle).capture
        return self._cuStreamIsCapturing(handle), graph.number if graph else 0, graph, [], [], 0

    def _cuStreamEndCapture(self, handle):
        self._captures.remove(graph := self._stream(handle).capture)
        for stream in self.streams.values():
            if stream.capture is graph:
                stream.capture = None
        if graph.invalidated or graph.unjoined - {graph.origin}:
            self._cuGraphDestroy(graph)
            raise Refusal(f"STREAM_CAPTURE_{'INVALIDATED' if graph.invalidated else 'UNJOINED'}")
        return graph

    def _cuUserObjectCreate(self, pointer, destroy, references, flags):
        assert flags == 1
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destroy))
        return UserObject(lambda: function(pointer), references)

    def _cuGraphRetainUserObject(self, graph, user_object, count, moves):
        user_object.references += 0 if moves else count
        graph.objects += [user_object] * count

    def _cuGraphInstantiate(self, graph, flags):
        copy = Graph(graph.number, nodes=graph.nodes, events=graph.events, modules=graph.modules)
        for user_object in graph.objects:
            self._cuGraphRetainUserObject(copy, user_object, 1, 0)
        return copy

    def _cuGraphLaunch(self, graph, handle):
        if graph.modules - self.modules.keys() or any(
            e not in self.events for _, e in graph.events
        ):
            raise Fault("a graph's module was unloaded, or its event destroyed")
        running = self._cuGraphInstantiate(graph, 0)
        stream, start = self._mark(self._stream(handle))
        stream.queue.extend([*graph.nodes, lambda: self._cuGraphDestroy(running)])
        self.events |= {event: (stream, start + count) for count, event in graph.events}

    def _cuGraphDestroy(self, graph):
        while graph.objects:
            user_object = graph.objects.pop()
            user_object.references -= 1
            if not user_object.references:
                user_object.destroy()

    _cuGraphExecDestroy = _cuGraphDestroy
