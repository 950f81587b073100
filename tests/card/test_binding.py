"""Holds the ctypes bindings to Huawei's headers and to ascend_library.h, with static_asserts."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from ascend_xla_backend.runtime.acl import binding, library
from tests.support import ROOT

STRUCTURES = [x for x in vars(library).values() if isinstance(x, type) and hasattr(x, "_fields_")]
# `Matches<A, B>` holds if ctypes may pass its type A where the header has B.
PRELUDE = """
#include <acl/acl.h>
#include <hccl/hccl.h>
#include <cstddef>
#include <type_traits>
#include "ascend_library.h"

template <class A, class B> struct Matches : std::is_same<A, std::remove_cv_t<B>> {};
template <class B> struct Matches<int, B> : std::bool_constant<
    std::is_same_v<int, B> || (std::is_enum_v<B> && sizeof(B) == sizeof(int))> {};
template <class A, class B> struct Matches<A*, B*> : Matches<A, std::remove_cv_t<B>> {};
template <class B> struct Matches<void*, B*> : std::bool_constant<
    std::is_void_v<B> || std::is_class_v<B>> {};

// Its argument may be overloaded. The one that is meant has no template, and this many parameters.
template <class> struct Takes;
template <class R, class... A> struct Takes<R(A...)> {
  template <class S, class... B> static constexpr bool As(S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B)) return false;
    else return Matches<R, S>::value && (Matches<A, B>::value && ...);
  }
};
"""
SIMPLE_TYPES = {
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint64: "uint64_t",  # which is also c_size_t
    ctypes.c_float: "float",
    ctypes.c_void_p: "void*",
    ctypes.c_char_p: "char*",
}


def spelt(kind):
    if issubclass(kind, ctypes.Structure):
        return kind.__name__
    return SIMPLE_TYPES.get(kind) or spelt(kind._type_) + "*"


def signature(name, result, *arguments):
    return f"Takes<{spelt(result)}({', '.join(map(spelt, arguments))})>::As(&{name})"


def layout(structure):
    name = structure.__name__
    yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for field, kind in structure._fields_:
        yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
        yield f"Matches<{spelt(kind)}, decltype({name}::{field})>::value"


def claims():
    """Yields all that the bindings assume, as C++ expressions."""
    for name, arguments in binding.FUNCTIONS.items():
        yield signature(name, ctypes.c_int, *arguments)
    for name in binding.TEXT_FUNCTIONS:
        yield signature(name, ctypes.c_char_p)
    for name, value in (binding.Constant.__members__ | binding.Code.__members__).items():
        yield f"{name} == {int(value)}"
    yield f"sizeof(HcclRootInfo) == {int(binding.Constant.HCCL_ROOT_INFO_BYTES)}"
    yield f"ASCEND_LIBRARY_VERSION == {library.ASCEND_LIBRARY_VERSION}"
    for name, types in library.ENTRY_POINTS.items():
        yield signature(name, *types)
    for structure in STRUCTURES:
        yield from layout(structure)


def false_claims(claims):
    """Compiles the claims, and returns those that the headers contradict."""
    if not os.environ.get("ACL_INCLUDE"):
        pytest.skip("ACL_INCLUDE does not name Huawei's ACL and HCCL headers")
    asserts = [f'static_assert({x}, "claim {n}.");' for n, x in enumerate(claims)]
    ours = ROOT / "ascend_xla_backend/exporter/templates"
    command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-", "-I", ours]
    command += ["-isystem", Path(os.environ["ACL_INCLUDE"])]
    source = "\n".join([PRELUDE, *asserts])
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    false = [x for n, x in enumerate(claims) if f"failed: claim {n}." in run.stderr]
    assert run.stderr.count("error:") == len(false), run.stderr
    return false


@pytest.mark.slow
def test_every_signature_constant_and_structure_is_the_headers():
    assert len(STRUCTURES) == 5
    assert false_claims(list(claims())) == []


@pytest.mark.slow
def test_each_kind_of_mistake_is_found():
    c = ctypes

    class AscendGrouping(c.Structure):
        _fields_ = (("ranks", c.POINTER(c.c_uint32)), ("group_size", c.c_uint32))

    wrong = [
        signature("aclrtSetDevice", c.c_int, c.c_uint32),
        signature("aclrtSetDevice", c.c_int, c.c_int64),
        signature("aclrtFree", c.c_int, c.c_void_p, c.c_size_t),
        signature("aclrtGetSocName", c.c_int),
        signature("aclrtGetDeviceCount", c.c_int, c.POINTER(c.c_uint64)),
        signature("aclrtMalloc", c.c_int, c.c_void_p, c.c_size_t, c.c_int),
        "ACL_HBM_MEM == 0",
        *(claim for claim in layout(AscendGrouping) if "offsetof" in claim),
    ]
    assert false_claims(wrong) == wrong
