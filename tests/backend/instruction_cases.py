"""One Program, written as text, that tries instructions one at a time, with NumPy's results."""

from functools import cache
from itertools import product

import numpy as np

import ascend_xla_backend as ascend
from ascend_xla_backend.program.dtypes import NUMPY, round_up
from ascend_xla_backend.program.program import fractal_side, natural_pitch

NAMES = {dtype: name for name, dtype in NUMPY.items()}
ROUNDINGS = {"RINT": np.rint, "TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
LINE_OPERATIONS = {
    "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "MAX": np.maximum, "MIN": np.minimum
}  # fmt: skip
SLOT = 2**15  # bytes of UB for each operand


class Cases:
    """Collects the cases. Each loads its sources, runs one instruction, and stores the result."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.declarations = {"operand": [], "result": []}
        self.cube = []
        self.vector = []
        self.operands = []
        self.expected = {}

    def words(self, *shape):
        return self.random.integers(-(2**31), 2**31, shape, np.int32)

    def window(self, role, name, array):
        rows, columns = array.shape
        dtype = NAMES[array.dtype]
        self.declarations[role].append(f"{role} {name} {dtype}[{rows},{columns}]")
        return f"@{name}[0 {dtype} {rows}x{columns}/{columns}]"

    def operand(self, array):
        self.operands.append(array)
        return self.window("operand", f"x{len(self.operands)}", array)

    def result(self, instruction, array):
        name = f"{instruction.lower()}_{len(self.expected)}"
        self.expected[name] = array
        return self.window("result", name, array)

    def add(self, instruction, expected, *sources):
        texts = []
        for slot, source in enumerate(sources, 1):
            if not isinstance(source, np.ndarray):
                texts.append(str(source))
                continue
            is_column = instruction.startswith("TROWEXPAND") and slot == 2
            loaded = source.T if is_column else source
            self.vector.append(f"TLOAD {ub_tile(slot, loaded)}, {self.operand(loaded)}")
            texts.append(ub_tile(slot, source, is_column))
        self.vector.append(f"{instruction} {ub_tile(0, expected)}, {', '.join(texts)}")
        self.vector.append(f"TSTORE {self.result(instruction, expected)}, {ub_tile(0, expected)}")

    def add_atomic(self, first, second):
        total = self.result("TSTORE_ADD", first + second)
        for instruction, array in (("TSTORE", first), ("TSTORE_ADD", second)):
            self.vector.append(f"TLOAD {ub_tile(0, array)}, {self.operand(array)}")
            self.vector.append(f"{instruction} {total}, {ub_tile(0, array)}")

    def add_scaled(self, expected, left, right, scale):
        dtype = NAMES[left.dtype]

        def tile(buffer, dtype, array):
            rows, columns = array.shape
            return f"{buffer}[0 {dtype} {rows}x{columns}/{round_up(columns, fractal_side(dtype))}]"

        factors = [tile("L0A", dtype, left), tile("L0B", dtype, right)]
        for factor, array in zip(factors, (left, right), strict=True):
            self.cube.append(f"TLOAD {tile('L1', dtype, array)}, {self.operand(array)}")
            self.cube.append(f"TEXTRACT {factor}, {tile('L1', dtype, array)}")
        sums = tile("L0C", "i32" if dtype == "i8" else "f32", expected)
        self.cube.append(f"TMATMUL {sums}, {', '.join(factors)}")
        self.cube.append(f"TSTORE_SCALED {self.result('TSTORE_SCALED', expected)}, {sums}, {scale}")

    def add_prefetch(self, array):
        self.vector.append(f"TPREFETCH {ub_tile(0, array[:2])}, {self.operand(array)}")

    def add_print(self, header, record):
        text = np.frombuffer(header.encode(), np.uint8)[None]
        self.vector.append(f"PRINT {self.operand(text)}, {self.operand(record)}")

    def program(self):
        def stream(lines):
            return [f"    {each}" for line in lines for each in (line, "pipe_barrier ALL")]

        head = ["format 2", "program cases", "chip 910B3", "groups 1"]
        head += self.declarations["operand"] + self.declarations["result"]
        cube = ["cube:", "  p0 = eq group, 0", "  if p0:", *stream(self.cube)] * bool(self.cube)
        vector = ["vector:", "  p1 = eq lane, 0", "  if p1:", *stream(self.vector)]
        lines = [*head, "workspace 0", *(cube or ["cube:"]), *vector, "constants 0:", "end", ""]
        return ascend.parse("\n".join(lines))


def ub_tile(slot, array, transposed=False):
    rows, columns = array.shape
    dtype = NAMES[array.dtype]
    pitch = natural_pitch(rows if transposed else columns, dtype)
    return f"UB[{slot * SLOT} {dtype} {rows}x{columns}/{pitch}{'T' * transposed}]"


def saturated(values, dtype, low=None, high=None):
    limits = np.iinfo(dtype)
    whole = np.nan_to_num(np.asarray(values, np.float64))
    return np.clip(whole, low or limits.min, high or limits.max).astype(dtype)


def add_integer_arithmetic(cases):
    x, y = cases.words(3, 20), cases.words(3, 20)
    cases.add("TAND", x & y, x, y)
    cases.add("TOR", x | y, x, y)
    cases.add("TSHLS", x << 7, x, 7)
    cases.add("TSHRS", x >> 31, x, 31)
    cases.add("TSHRS_LOGICAL", (x.view(np.uint32) >> 5).view(np.int32), x, 5)
    cases.add("TEXPANDS", np.full((3, 20), -300, np.int16), -300)
    cases.add("TTRANS", np.int16(x).T, np.int16(x), ub_tile(2, np.zeros((32, 32), np.int16)))
    cases.add("TROWEXPAND", np.int16(x[:, :1]).repeat(20, 1), np.int16(x[:, :1]))
    cases.add("TCOLEXPAND", np.int16(x[:1]).repeat(3, 0), np.int16(x[:1]))
    for (suffix, operation), values in product(LINE_OPERATIONS.items(), (x, np.float32(x))):
        column, row = values[:, 5:6], values[1:2]
        cases.add(f"TROWEXPAND{suffix}", operation(values, column), values, column)
        cases.add(f"TCOLEXPAND{suffix}", operation(values, row), values, row)


def add_conversions(cases):
    edges = [0.5, 1.5, -2.5, 7.5, -8.5, 127.5, 300, -300, 4e4, -4e4, 2**31, -3e9, np.inf, -np.inf]
    x = np.float32([[*edges, np.nan, 0], cases.random.uniform(-9, 9, 16)])
    with np.errstate(over="ignore"):
        halves = np.float16(x)
    for mode, rounded in ROUNDINGS.items():
        cases.add("TCVT", rounded(x), x, mode)
    for dtype, source, mode in (
        (np.int32, x, "TRUNC"),
        (np.int32, halves, "FLOOR"),
        (np.int32, x.astype(NUMPY["bf16"]), "CEIL"),
        (np.int16, x, "RINT"),
        (np.int8, halves, "RINT"),
    ):
        cases.add("TCVT", saturated(ROUNDINGS[mode](np.float64(source)), dtype), source, mode)
    words = saturated(x, np.int32)
    shorts = saturated(x, np.int16)
    cases.add("TCVT", shorts, words, "RINT")
    cases.add("TCVT", np.float32(shorts), shorts, "RINT")
    cases.add("TCVT", np.float16(shorts), shorts, "RINT")

    every_byte = np.arange(256, dtype=np.uint8).reshape(4, 64)
    cases.add("TCVT_UNSIGNED", np.float16(every_byte), every_byte.view(np.int8), "RINT")
    nibbles = np.stack([every_byte % 16, every_byte // 16], axis=-1).reshape(4, 128)
    signed = np.float16(np.where(nibbles < 8, nibbles, nibbles - 16.0))
    cases.add("TCVT_UNPACK", signed, every_byte.view(np.int8), "RINT")
    cases.add("TCVT_PACK", every_byte.view(np.int8), signed, "RINT")
    clipped = saturated(np.rint(halves), np.int8, -8, 7)
    cases.add("TCVT_PACK", clipped[:, 0::2] & 15 | clipped[:, 1::2] << 4, halves, "RINT")


def add_permutations(cases):
    table = cases.words(3, 20)
    rows, columns = (cases.random.integers(0, size, (2, 30), np.int32) for size in table.shape)
    positions = rows * natural_pitch(20, "i32") + columns
    for values in (table, np.float32(table)):
        cases.add("TGATHER", values[rows, columns], values, positions)
    updates = cases.words(2, 30)
    scattered = np.zeros_like(table)
    for row, column, update in zip(rows.flat, columns.flat, updates.flat, strict=True):
        scattered[row, column] = update
    cases.add("TSCATTER", scattered, updates, positions)

    line = cases.words(1, 96)
    patterns = {"P0101": (0, 2), "P1010": (1, 2), "P0001": (0, 4)}
    patterns |= {"P0010": (1, 4), "P0100": (2, 4), "P1000": (3, 4)}
    for pattern, (first, step) in patterns.items():
        cases.add("TGATHER_PATTERN", line[:, first::step], line, pattern)

    keys = cases.random.choice(np.float32([-np.inf, -2, -0.0, 0, 1e-30, 3, np.inf]), (1, 256))
    labels = cases.words(1, 256)

    def in_runs(length):
        order = np.argsort(-keys.reshape(-1, length), axis=1, stable=True)
        places = (order + np.arange(0, keys.size, length)[:, None]).ravel()
        return np.stack([keys.view(np.int32)[0, places], labels[0, places]], 1).reshape(1, -1)

    cases.add("TSORT32", in_runs(32), keys, labels)
    cases.add("TMRGSORT", in_runs(128), in_runs(32), 32)


def add_stores(cases):
    for dtype in ("f32", "f16", "bf16", "i32"):
        cases.add_atomic(*cases.random.uniform(-99, 99, (2, 3, 20)).astype(NUMPY[dtype]))
    left = cases.random.integers(-20, 20, (20, 24), np.int8)
    right = cases.random.integers(-20, 20, (24, 40), np.int8)
    scaled = np.int32(left) @ right * 0.375
    quantised = saturated(np.rint(scaled), np.int8)
    cases.add_scaled(np.float16(scaled), left, right, 0.3752)  # which 10 bits hold as 0.375
    cases.add_scaled(quantised, left, right, 0.375)
    cases.add_scaled(quantised, np.float32(left), np.float32(right), 0.375)


@cache
def all_cases():
    cases = Cases()
    for add in (add_integer_arithmetic, add_conversions, add_permutations, add_stores):
        add(cases)
    cases.add_prefetch(cases.words(5, 16))
    cases.add_print('{"format": "*/ #error", "values": []}', np.zeros((1, 1), np.int32))
    return cases
