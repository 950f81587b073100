cmake_minimum_required(VERSION 3.20)
project(ling_jax LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "ling-jax needs a C++17 compiler to build its Ascend emulator, and found none. Install one:\n"
    "  Debian, Ubuntu:     sudo apt install g++\n"
    "  Fedora, openEuler:  sudo dnf install gcc-c++\n"
    "  macOS:              xcode-select --install\n"
    "  conda:              conda install -c conda-forge cxx-compiler\n"
    "If you have one, point the CXX environment variable at it.")
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The emulator and the timing model, with the Program decoder that they share.
set(BACKEND ascend_xla_backend)
file(GLOB SOURCES CONFIGURE_DEPENDS ${BACKEND}/*/native/*.cc ${BACKEND}/*/native/*.h)
list(SORT SOURCES)

# Python compares this with its own copy of the sources, to catch a stale library.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${SOURCES})
foreach(SOURCE ${SOURCES})
  file(SHA256 ${SOURCE} DIGEST)
  string(APPEND DIGESTS ${DIGEST})
endforeach()
string(SHA256 DIGEST ${DIGESTS})
set_source_files_properties(${BACKEND}/emulator/native/ffi.cc PROPERTIES
  COMPILE_DEFINITIONS ASCEND_SOURCE_DIGEST="${DIGEST}")

add_library(ascend_emulator MODULE ${SOURCES})
set_target_properties(ascend_emulator PROPERTIES SUFFIX .so CXX_VISIBILITY_PRESET hidden)
target_compile_features(ascend_emulator PRIVATE cxx_std_17)
target_include_directories(ascend_emulator PRIVATE ${BACKEND}/program/native)
target_include_directories(ascend_emulator SYSTEM PRIVATE ${JAXLIB}/include)
target_compile_options(ascend_emulator PRIVATE
  -Wall -Wextra -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math -fwrapv
  -fno-strict-aliasing)
install(TARGETS ascend_emulator DESTINATION ascend_xla_native)
