"""Run the subset of PTX that ptxexpr emits, from its text, on all threads at once.

It shares no code with the package. Threads that diverge wait at their own instruction, and the
ones that are furthest behind always go next. A basic block is decoded when it is first reached.
"""

import ctypes
import re
import struct

import numpy as np

from tests.emulator import machine
from tests.emulator.instructions import BRANCHES, INSTRUCTION, SPECIAL_REGISTERS, TYPES, Decoder
from tests.emulator.memory import Block, Fault

_INSTRUCTION = re.compile(r"(?:@(\S+) )?([\w.]+)(.*);")
_ARRAY_SPACING = 2**20  # bytes, so that an access beyond one array is in no other
_OPERAND = re.compile(r"[^\s,(){}]+")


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
        self.entry, header, body = re.search(
            r"\.visible \.entry (\w+)\((.*?)\)\s*(?:\.maxnreg \d+\s*)?\{(.*)\}", text, re.S
        ).groups()

        self.parameters, self.parameter_bytes = {}, 0
        for kind, name in re.findall(r"\.param \.(\w+) (\w+)", header):
            size = TYPES[kind].itemsize
            offset = -(-self.parameter_bytes // size) * size
            self.parameters[name], self.parameter_bytes = (offset, size), offset + size

        self.registers = dict.fromkeys(SPECIAL_REGISTERS, TYPES["u32"])
        self.labels, tables, self.code = {}, {}, []
        self.arrays = {}  # a name -> its state space and its size
        for line in filter(None, map(str.strip, body.splitlines())):
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif line[0] != "." and ":" not in line:
                guard, opcode, rest = _INSTRUCTION.fullmatch(line).groups()
                self.code.append((guard, opcode, tuple(_OPERAND.findall(rest))))
            elif match := re.fullmatch(r"\.reg \.(\w+) (%\w+)<(\d+)>;", line):
                names = [f"{match[2]}{i}" for i in range(int(match[3]))]
                self.registers |= dict.fromkeys(names, TYPES[match[1]])
            elif match := re.fullmatch(r"(\S+): \.branchtargets (.*);", line):
                tables[match[1]] = match[2].split(", ")
            elif match := re.fullmatch(r"\.(shared|local) \.align 16 \.b8 (\w+)\[(\d+)\];", line):
                self.arrays[match[2]] = match[1], int(match[3])
            else:
                assert line == '.pragma "nounroll";', line
        names = [*self.arrays, *self.tables_of_bytes]
        self.bases = {name: i * _ARRAY_SPACING for i, name in enumerate(names)}
        self.tables = {
            name: np.array([self.labels[label] for label in labels], np.uint32)
            for name, labels in tables.items()
        }

        self.addresses = set()  # the registers that derive from a cvta.to.global
        for _, opcode, operands in self.code:
            derived = not self.addresses.isdisjoint(operands[1:])
            repacks = opcode == "mov.b64" and len(operands) == 3
            if opcode.startswith("cvta.to.global") or (derived and not repacks):
                self.addresses.add(operands[0])
        self._joins = {*self.labels.values(), len(self.code)}
        self._decoder = Decoder(self)
        self._decoded = np.zeros(len(self.code) * INSTRUCTION.size, np.uint8)

    def launch(self, memory, blocks, threads, arguments, issued=None):
        """Run it. `issued` is an array in which to count each instruction, once for a warp."""
        if len(arguments) != self.parameter_bytes or len(arguments) > 4096:
            raise Fault(f"{len(arguments)} bytes of arguments for {self.parameter_bytes}")
        size, library = blocks * threads, machine.library()
        regions = list(memory.blocks.values()), list(self._new_arrays(blocks, threads))
        buffers = [
            self._decoded,
            np.frombuffer(arguments, np.uint8),
            *(np.frombuffer(b"".join(b.packed for b in each), np.uint8) for each in regions),
            np.zeros(len(self.registers), np.uintp),
            np.zeros(size, np.uint32),
            np.empty(size, np.uint32),
            np.empty(size, np.uint64),
        ]
        counts = len(self.code), *map(len, regions), len(self.registers), blocks, threads
        addresses = (
            *(each.ctypes.data for each in buffers),
            0 if issued is None else issued.ctypes.data,
        )
        grid = struct.pack("15Q", *addresses, *counts)
        try:
            while (at := library.run(grid)) != len(self.code):
                if at < 0:
                    raise Fault(ctypes.c_char_p.in_dll(library, "fault").value.decode())
                self._decode_block(at)
        finally:
            library.free_registers(grid)

    def _new_arrays(self, blocks, threads):
        for name, (space, size) in self.arrays.items():
            total = size * blocks * (threads if space == "local" else 1)
            data, written = np.zeros(total, np.uint8), np.zeros(total, bool)
            yield Block.of(self.bases[name], data, written, space, size)
        for name, data in self.tables_of_bytes.items():
            yield Block.of(self.bases[name], data, np.ones(len(data), bool), "const")

    def _decode_block(self, start):
        stop = start + 1
        while stop not in self._joins and self.code[stop - 1][1] not in BRANCHES:
            stop += 1
        decoded = b"".join(self._decoder.decode(*each) for each in self.code[start:stop])
        self._decoded.data[start * INSTRUCTION.size : stop * INSTRUCTION.size] = decoded
