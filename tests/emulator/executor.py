"""Run the subset of PTX that ptxexpr emits, from its text, on all threads at once.

It shares no code with the package. Threads that diverge wait at their own instruction, and the
ones that are furthest behind always go next.
"""

import functools
import itertools
import re

import numpy as np

from tests.emulator.instructions import TYPES, Decoder
from tests.emulator.memory import Fault, Memory

_SPECIAL_REGISTERS = "%tid.x", "%ctaid.x", "%ctaid.y", "%ntid.x", "%nctaid.x"


class Program:
    """A parsed module."""

    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        if ".address_size 64" not in text:
            raise Fault("the module does not have 64-bit addresses")
        self.imports = re.findall(r"\.extern \.func \(.*?\) (\w+)", text)
        self.tables_of_bytes = {
            name: np.array(data.split(", "), np.uint8)
            for name, data in re.findall(r"\.const \.b8 (\w+)\[\d+\] = \{(.*)\};", text)
        }
        assert len(self.tables_of_bytes) < 2  # as every array begins at 0 in its state space
        self.entry, header, body = re.search(
            r"\.visible \.entry (\w+)\((.*?)\)\s*(?:\.maxnreg \d+\s*)?\{(.*)\}", text, re.S
        ).groups()

        self.parameters, self.parameter_bytes = {}, 0
        for kind, name in re.findall(r"\.param \.(\w+) (\w+)", header):
            size = TYPES[kind].itemsize
            offset = -(-self.parameter_bytes // size) * size
            self.parameters[name], self.parameter_bytes = (offset, size), offset + size

        self.registers = dict.fromkeys(_SPECIAL_REGISTERS, TYPES["u32"])
        self.labels, self.tables, self.code = {}, {}, []
        self.arrays = {}  # a name -> its size. Each is the only one of its state space.
        for line in filter(None, map(str.strip, body.splitlines())):
            if match := re.fullmatch(r"\.reg \.(\w+) (%\w+)<(\d+)>;", line):
                self.registers |= {f"{match[2]}{i}": TYPES[match[1]] for i in range(int(match[3]))}
            elif match := re.fullmatch(r"(\S+): \.branchtargets (.*);", line):
                self.tables[match[1]] = match[2].split(", ")
            elif match := re.fullmatch(r"\.(shared|local) \.align 16 \.b8 (\w+)\[(\d+)\];", line):
                assert match[2].startswith(match[1])
                self.arrays[match[2]] = int(match[3])
            elif line == '.pragma "nounroll";':
                continue
            elif line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            else:
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.]+)(.*);", line).groups()
                self.code.append((guard, opcode, re.findall(r"[^\s,(){}]+", rest)))

        self.addresses = set()  # the registers that derive from a cvta.to.global
        for _, opcode, operands in self.code:
            derived = not self.addresses.isdisjoint(operands[1:])
            repacks = opcode == "mov.b64" and len(operands) == 3
            if opcode.startswith("cvta.to.global") or (derived and not repacks):
                self.addresses.add(operands[0])
        self._joins = {*self.labels.values(), len(self.code)}
        self._decoder, self._blocks = Decoder(self), {}

    def block(self, start):
        """Return a basic block's steps, and a function that says where its threads go next.

        That function gives an index in the code for all the threads, or an array with one for each.
        """
        if start not in self._blocks:
            self._blocks[start] = self._decode_block(start)
        return self._blocks[start]

    def _decode_block(self, start):
        steps = []
        for following in itertools.count(start + 1):
            guard, opcode, operands = self.code[following - 1]
            if opcode in ("bra", "bra.uni", "brx.idx.uni", "ret", "trap"):
                return steps, self._decode_branch(guard, opcode, operands, following)
            assert guard is None
            steps.append(self._decoder.step(opcode, operands))
            if following in self._joins:
                break
        return steps, lambda active: following

    def _decode_branch(self, guard, opcode, operands, following):
        if opcode == "trap":
            raise Fault("the kernel trapped")
        if opcode == "brx.idx.uni":
            targets = np.array([self.labels[label] for label in self.tables[operands[1]]])
            index = self._decoder.reader(operands[0], TYPES["u32"])
            return lambda active: _uniform_branch(active, targets, index(active))
        target = len(self.code) if opcode == "ret" else self.labels[operands[0]]
        if guard is None:
            return lambda active: target
        read = self._decoder.reader(guard.lstrip("!"), TYPES["pred"])
        if_true, if_false = (following, target) if guard.startswith("!") else (target, following)

        def branch(active):
            true = np.count_nonzero(flags := read(active))
            if 0 < true < active.count:
                return np.where(flags, if_true, if_false)
            return if_true if true else if_false

        return branch

    def launch(self, memory, blocks, threads, arguments):
        if len(arguments) != self.parameter_bytes or len(arguments) > 4096:
            raise Fault(f"{len(arguments)} bytes of arguments for {self.parameter_bytes}")
        with np.errstate(all="ignore"):
            _Grid(self, memory, blocks, threads, arguments).run()


def _uniform_branch(active, targets, index):
    changes = index[1:] != index[:-1]
    if not np.count_nonzero(changes):
        return int(targets[index[0]])
    if changes[np.diff(active.threads // 32) == 0].any():
        raise Fault("a warp diverges at a uniform branch")
    return targets[index]


class _Grid:
    def __init__(self, program, memory, blocks, threads, arguments):
        self.program, self.memory, self.arguments = program, memory, arguments
        self.size = blocks * threads
        number = np.arange(self.size, dtype=np.uint32)
        special = number % threads, number // threads, 0, threads, blocks
        self.registers = {
            name: np.full_like(number, value)
            for name, value in zip(_SPECIAL_REGISTERS, special, strict=True)
        }
        # For each state space: its memory, and where each thread's array begins in it.
        self.spaces = {}
        for name, size in program.arrays.items():
            space = name.rstrip("0123456789")
            owners = (number // threads if space == "shared" else number).astype(np.uint64)
            own = Memory(capacity=0)
            first = own.allocate(size * (int(owners[-1]) + 1))
            self.spaces[space] = own, first + owners * size, size

    def run(self):
        end = len(self.program.code)
        waiting = {0: [np.arange(self.size)]}  # an index in the code -> groups of threads
        while (at := min(waiting)) < end:
            groups = waiting.pop(at)
            active = _Active(self, np.sort(np.concatenate(groups)) if groups[1:] else groups[0])
            others = min(waiting, default=end)
            while type(at) is int and at < others:
                steps, branch = self.program.block(at)
                for step in steps:
                    step(active)
                at = branch(active)
            active.write_back()
            if type(at) is int:
                waiting.setdefault(at, []).append(active.threads)
            else:
                for each in np.unique(at).tolist():
                    waiting.setdefault(each, []).append(active.threads[at == each])


class _Active(dict):
    """Holds the registers of the threads that run in step, until they diverge or meet others."""

    __slots__ = "_fetched", "_whole_warps", "count", "grid", "threads"

    def __init__(self, grid, threads):
        self.grid, self.threads, self.count = grid, threads, len(threads)
        self._fetched, self._whole_warps = {}, False

    def __missing__(self, register):
        self[register] = self._fetched[register] = self.grid.registers[register][self.threads]
        return self[register]

    def write_back(self):
        """Store the changed registers in the grid's, where any other thread has garbage."""
        registers, size = self.grid.registers, self.grid.size
        for register, values in self.items():
            if values is not self._fetched.get(register):
                if register not in registers:
                    registers[register] = _garbage(size, values.dtype).copy()
                registers[register][self.threads] = values

    def check_whole_warps(self, mask):
        self._whole_warps = self._whole_warps or not (np.bincount(self.threads // 32) % 32).any()
        if mask != "0xffffffff" or not self._whole_warps:
            raise Fault("a shuffle or a barrier without its whole warp")


@functools.lru_cache(64)
def _garbage(size, dtype):
    return np.full(size * dtype.itemsize, 0xCD, np.uint8).view(dtype)
