cmake_minimum_required(VERSION 3.20)
project(ling_jax LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "ling-jax needs a C++17 compiler to build its kernels and its emulator, and found none. Install one:\n"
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

# Python compares a library's digest with that of its own copy of the sources, to catch a stale one.
function(add_native_library NAME FOLDERS DIGEST_FILE)
  foreach(FOLDER ${FOLDERS})
    file(GLOB FILES CONFIGURE_DEPENDS ${FOLDER}/*.cc ${FOLDER}/*.h)
    list(SORT FILES)
    list(APPEND SOURCES ${FILES})
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${SOURCES})
  foreach(SOURCE ${SOURCES})
    file(SHA256 ${SOURCE} DIGEST)
    string(APPEND DIGESTS ${DIGEST})
  endforeach()
  string(SHA256 DIGEST ${DIGESTS})
  set_source_files_properties(${DIGEST_FILE} PROPERTIES COMPILE_DEFINITIONS ${ARGN}="${DIGEST}")

  list(FILTER SOURCES EXCLUDE REGEX "/table.cc$")
  add_library(${NAME} MODULE ${SOURCES})
  set_target_properties(${NAME} PROPERTIES SUFFIX .so)
  target_include_directories(${NAME} SYSTEM PRIVATE ${JAXLIB}/include)
  install(TARGETS ${NAME} DESTINATION ascend_xla_native)
endfunction()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -fopenmp-simd -ffp-contract=fast -fno-math-errno
  -fno-trapping-math -fwrapv -fno-strict-aliasing)

# The emulator and the timing model, with the Program decoder that they share.
set(EMULATOR ascend_xla_backend/runtime/emulator/native)
set(DECODER ascend_xla_backend/program/native)
add_native_library(ascend_emulator "${EMULATOR};${DECODER};ascend_xla_backend/timing/native"
  ${EMULATOR}/launch.cc ASCEND_SOURCE_DIGEST)
target_include_directories(ascend_emulator PRIVATE ${DECODER})

# The cpu backend's kernels, with their table compiled once for each instruction set.
set(KERNELS ling_jax/kernels/native)
add_native_library(ling_cpu ${KERNELS} ${KERNELS}/dispatch.cc SOURCE_DIGEST)

function(add_instruction_set NAME LANES)
  add_library(${NAME} OBJECT ${KERNELS}/table.cc)
  target_compile_definitions(${NAME} PRIVATE LING_TABLE=${NAME} LING_LANES=${LANES})
  target_compile_options(${NAME} PRIVATE ${ARGN})
  target_link_libraries(ling_cpu PRIVATE ${NAME})
endfunction()

add_instruction_set(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(VNNI -mavx512vnni)
  set(BF16 -mavx512bf16)
  option(LING_SIMULATE_AVX512 "For tests: build the AVX-512 kernels out of AVX2" OFF)
  if(LING_SIMULATE_AVX512)
    set(AVX512 -O1 -mavx2 -mfma -Wno-psabi -DLING_SIMULATED -I${CMAKE_SOURCE_DIR}/tests/kernels/avx512)
    set(VNNI "")
    set(BF16 "")
    target_compile_definitions(ling_cpu PRIVATE LING_SIMULATED)
  endif()
  add_instruction_set(avx2 8 -mavx2 -mfma -mtune=skylake)
  add_instruction_set(avx512 16 ${AVX512})
  add_instruction_set(avx512_vnni 16 ${AVX512} ${VNNI} -DLING_INTEGER_DOTS)
  add_instruction_set(avx512_bf16 16 ${AVX512} ${VNNI} ${BF16} -DLING_INTEGER_DOTS -DLING_BFLOAT_DOTS)
endif()
