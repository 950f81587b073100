"""The stand-in's `bisheng`: it checks its flags, and builds a source's host pass with g++.

In place of machine code, the library gets the Programs whose text lies beside the source. The
tests' own process encodes those, since importing the backend here would take seconds.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

REQUIRED = ("-fPIC", "-shared", "-xcce", "-O2", "-std=gnu++17", "-DMEMORY_BASE")
MIXED_ARCHITECTURES = ("--cce-aicore-arch=dav-c220", "--npu-arch=dav-2201")
LLVM_OPTIONS = (
    "-cce-aicore-stack-size=0x8000",
    "-cce-aicore-function-stack-size=0x8000",
    "-cce-aicore-record-overflow=true",
    "-cce-aicore-dcci-insert-for-scalar=false",
    "-cce-aicore-addr-transform",
)
FOR_GXX = ("-I", "-L", "-l", "-D", "-W", "-fvisibility")
HOME = Path(__file__).parent.parent


def main(arguments):
    if arguments == ["--version"]:
        print("bisheng (a stand-in for tests)")
        return 0
    folder = Path(os.environ["STAND_IN_FOLDER"])
    with (folder / "compilations").open("a") as log:
        log.write(" ".join(arguments) + "\n")
    if (folder / "compiler_error").exists():
        refuse((folder / "compiler_error").read_text())
    source, output, options = read_arguments(arguments)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ask(folder, f"embed\n{source.resolve().parent}\0{scratch}")
        command = ["g++", "-std=gnu++17", "-O0", "-pipe", "-fPIC", "-shared", "-Wl,-z,defs"]
        command += ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]
        # The stub of the PTO headers must come before any real ones that the options name.
        command += [f"-I{HOME}/stub", "-isystem", HOME / "include"]
        command += ["-include", f"{scratch}/kernels.h", source, "-o", output]
        return subprocess.run([*command, *options]).returncode


def read_arguments(arguments):
    """Returns the source, the output and the options that g++ shares with the real compiler."""
    for flag in (*REQUIRED, "-o"):
        if flag not in arguments:
            refuse(f"{flag} is missing")
    if sum(flag in MIXED_ARCHITECTURES for flag in arguments) != 1:
        refuse(f"give one of {' and '.join(MIXED_ARCHITECTURES)}")
    sources, options = [], []
    words = iter(arguments)
    for word in words:
        if word == "-o":
            output = next(words)
        elif word == "-mllvm":
            if (option := next(words)) not in LLVM_OPTIONS:
                refuse(f"unknown argument: -mllvm {option}")
        elif word.startswith(FOR_GXX):
            options.append(word)
        elif word.endswith(".cpp"):
            sources.append(Path(word))
        elif word not in (*REQUIRED, *MIXED_ARCHITECTURES):
            refuse(f"unknown argument: {word}")
    if len(sources) != 1:
        refuse("give one .cpp file")
    require_includes(options)
    return sources[0], output, options


def require_includes(options):
    given = {Path(option[2:]).resolve() for option in options if option.startswith("-I")}
    for name in ("include", "pkg_inc", "pkg_inc/runtime", "pkg_inc/profiling"):
        if (HOME / name).resolve() not in given:
            refuse(f"-I{HOME / name} is missing")


def ask(folder, request):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(folder / "socket"))
        peer.sendall(request.encode())
        peer.shutdown(socket.SHUT_WR)
        reply = peer.makefile().read()
    if not reply.startswith("ok "):
        refuse(reply)


def refuse(problem):
    sys.exit(f"bisheng: error: {problem}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
