"""Writes the header through which the stand-in's compiler puts Programs in a library."""

import hashlib

from ascend_xla_backend.exporter.arguments import arguments_of
from ascend_xla_backend.exporter.kernel import entry_point
from ascend_xla_backend.program.encode import encode
from ascend_xla_backend.program.executable import Executable
from ascend_xla_backend.program.executable_parser import parse
from ascend_xla_backend.program.scalar_operands import controlling_operands


def embed(folder, scratch):
    """Writes kernels.h into `scratch`, for all the Programs whose text is in `folder`."""
    programs = {}
    for path in [*folder.glob("program.txt"), *sorted(folder.glob("*.executable.txt"))]:
        programs |= _programs_in(path.read_text())
    kernels = (_define(name, program, scratch) for name, program in programs.items())
    text = f"#include <stand_in_launch.h>\nnamespace stand_in {{\n{''.join(kernels)}}}\n"
    (scratch / "kernels.h").write_text(text)


def _programs_in(text):
    parsed = parse(text)
    programs = parsed.programs if isinstance(parsed, Executable) else [parsed]
    return {entry_point(program): program for program in programs}


def _define(name, program, scratch):
    """Returns the definition of one `Kernel` of stand_in_launch.h."""
    words, strings = encode(program)
    files = {
        "words": words.tobytes(),
        "strings": f"{strings}\0".encode(),
        "text": f"{program}\0".encode(),
    }
    digest = hashlib.sha256(files["words"] + files["strings"]).hexdigest()
    tensors = arguments_of(program)
    controlling = controlling_operands(program)
    arguments = ", ".join(_argument(tensor, program, controlling) for tensor in tensors)
    arrays = [tensors.index(x) for x in (program.constants, *program.operands, *program.results)]
    included = "".join(_include(scratch / f"{part}_{name}", data) for part, data in files.items())
    return f"""{included}\
static const Argument arguments_{name}[] = {{{arguments}}};
static const uint32_t arrays_{name}[] = {{{", ".join(map(str, arrays))}}};
static const Kernel kernel_{name} = {{
    "{name}", "{digest}", {program.groups}, {len(tensors)}, arguments_{name},
    {1 + len(program.operands)}, {len(arrays)}, arrays_{name}, {len(words)},
    reinterpret_cast<const int64_t*>(words_{name}), strings_{name}, text_{name}}};
"""


def _argument(tensor, program, controlling):
    size = tensor.size * (program.groups if tensor is program.workspace else 1)
    flags = f"{tensor in program.results}, {tensor in controlling}".lower()
    return f'{{"`{tensor.name}`", {size}, {flags}}}'


def _include(path, data):
    """Returns an array of bytes that the assembler reads from a file, far faster than a literal."""
    path.write_bytes(data)
    directives = f'.pushsection .rodata; .balign 8; {path.name}: .incbin \\"{path}\\"; .popsection'
    declaration = f'extern "C" [[gnu::visibility("hidden")]] const char {path.name}[];'
    return f'asm("{directives}");\n{declaration}\n'
