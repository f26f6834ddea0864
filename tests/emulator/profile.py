"""Counts the instructions that kernels issue, as an estimate of what a GPU's profiler would say."""

import collections

import numpy as np

# ptxas makes no instruction of these, or folds them into their users. `bra.uni` joins handlers.
_FREE = "mov.", "ld.param.", "cvta.", "neg.", "abs.", "not.pred", "bra.uni", "cvt.u32.u64"
_WITHOUT_RESULT = "st.", "red.", "atom.", "bra", "brx.", "bar.", "ret", "trap", "call"
_NO_ARITHMETIC = "ld.", "st.", "selp.", "copysign.", "red."  # of which `red` runs in the L2 cache


class Profile:
    def __init__(self):
        self._counters = {}

    def counters(self, program):
        return self._counters.setdefault(program, np.zeros(len(program.code), np.uint64))

    def opcodes(self, entry=None):
        """Count each opcode, in all kernels or in those of one name."""
        counts = collections.Counter()
        for program, issued in self._counters.items():
            if entry in (None, program.entry):
                for index in _live(program.code):
                    if not (opcode := program.code[index][1]).startswith(_FREE):
                        counts[opcode] += int(issued[index])
        return counts

    def float64_share(self, entry=None):
        """Return the share that needs the float64 units, conversions included."""
        counts = self.opcodes(entry)
        wide = (n for op, n in counts.items() if "f64" in op and not op.startswith(_NO_ARITHMETIC))
        return sum(wide) / counts.total()


def _live(code):
    """Return the indices of the instructions that an effect depends on."""
    writers, reads, pending = collections.defaultdict(list), [], []
    for index, (guard, opcode, operands) in enumerate(code):
        names = [each.strip("[]").partition("+")[0] for each in operands]
        results = len(names) - 1 if opcode.startswith("ld.") else 1
        if opcode == "mov.b64" and len(names) == 3 and names[0].startswith(("%r", "%s")):
            results = 1 if names[0].startswith(("%rd", "%sd")) else 2
        if opcode.startswith(_WITHOUT_RESULT):
            pending.append(index)
            results = 0
        for name in names[:results]:
            writers[name].append(index)
        reads.append([*names[results:], *([guard.lstrip("!")] if guard else [])])
    live = set(pending)
    while pending:
        for name in reads[pending.pop()]:
            pending += (new := [each for each in writers.pop(name, ()) if each not in live])
            live.update(new)
    return live
