"""`Ops` for the CPU: nothing is computed, each call appends to a list of the native plan's instructions."""

from dataclasses import dataclass
from typing import Any

from tokenleap.backends.cpu.weights import CpuMatrix
from tokenleap.backends.interface import Context, Floats


class Value:
    """Stands for a result, which gets a register once the whole pass is known."""


@dataclass
class Instruction:
    """A call to the native plan's method `name`. Values among the arguments, in lists too, become registers."""

    name: str
    arguments: list[Any]

    def values(self) -> list[Value]:
        flat = [item for entry in self.arguments for item in (entry if isinstance(entry, list) else [entry])]
        return [item for item in flat if isinstance(item, Value)]


class Recorder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: dict[Value, Floats] = {}

    def embed(self, table: CpuMatrix, ids: Value) -> Value:
        return self._emit("embed", table.native, ids)

    def linear(self, x: Value, weight: CpuMatrix, bias: Floats | None = None) -> Value:
        out = Value()
        # Products of the same rows in the same format join one instruction, which quantises the rows once.
        for earlier in reversed(self.instructions[-8:]):
            if earlier.name == "linear":
                rows, matrices, outs = earlier.arguments
                if rows is x and matrices[0].shape.format == weight.shape.format:
                    matrices.append(weight.native)
                    outs.append(out)
                    break
        else:
            self.instructions.append(Instruction("linear", [x, [weight.native], [out]]))
        return out if bias is None else self.add(out, self._constant(bias))

    def gated_mlp(self, x: Value, gate: CpuMatrix, up: CpuMatrix, down: CpuMatrix) -> Value:
        return self.linear(self._emit("silu_gate", self.linear(x, gate), self.linear(x, up)), down)

    def add(self, a: Value, b: Value) -> Value:
        return self._emit("add", a, b)

    def gather(self, x: Value, rows: Value) -> Value:
        return self._emit("gather", x, rows)

    def norm(self, x: Value, weight: Floats, epsilon: float) -> Value:
        return self._emit("rms_norm", x, self._constant(weight), epsilon)

    def angles(self, positions: Value, frequencies: Floats, gain: float) -> Value:
        return self._emit("angles", positions, self._constant(frequencies), gain)

    def rotate(self, x: Value, angles: Value, head_dim: int) -> Value:
        return self._emit("rotate", x, angles, head_dim)

    def remember(self, context: Context, layer: int, k: Value, v: Value) -> None:
        self.instructions.append(Instruction("cache_write", [k, v, layer]))

    def attend(self, context: Context, layer: int, q: Value, scale: float) -> Value:
        return self._emit("attend", q, layer, scale)

    def _emit(self, name: str, *arguments: object) -> Value:
        out = Value()
        self.instructions.append(Instruction(name, [*arguments, out]))
        return out

    def _constant(self, values: Floats) -> Value:
        value = Value()
        self.constants[value] = values
        return value
