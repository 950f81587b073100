# These need CANN:
#   make library    builds the shared library, whose interface is ascend_library.h
#   make device     also builds main.cpp, and runs it on a card
#   make cycles     runs it on CANN's cycle simulator, which needs no card
#
# These need only g++ 14 or later, and in PTO_INCLUDE the folder that holds pto/pto-inst.hpp:
#   make simulate   runs main.cpp on Huawei's CPU simulator
#   make legality   runs each kernel's device instructions on mock intrinsics
#   make passes     compiles launch.cpp as each of CANN's three passes sees it
#
# ARGUMENTS go to main.cpp.
include library.mk

ASCEND_TOOLKIT_HOME ?= /usr/local/Ascend/ascend-toolkit/latest
ASCEND_HOME_PATH ?= $(ASCEND_TOOLKIT_HOME)
PTO_INCLUDE ?= $(ASCEND_HOME_PATH)/include
ACL_INCLUDE ?= $(ASCEND_HOME_PATH)/include
export PATH := $(ASCEND_HOME_PATH)/bin:$(PATH)

JOBS ?= $(shell nproc)
MAKEFLAGS += -j$(JOBS)
HEADERS = $(wildcard *.h kernels/*.h)

.PHONY: library device cycles simulate legality passes
.DELETE_ON_ERROR:

library: lib$(NAME).so

device simulate legality: %: %.out
	./$< $(ARGUMENTS)

cycles: device.out
	ASCEND_NPU_TIMEOUT=86400 msprof op simulator --soc-version=$(SOC) $(MSPROF_FLAGS) ./$< $(ARGUMENTS)

# With CANN. Every kernel is built as a mixed one, for a cube core and two vector cores.
CANN_INCLUDES = -I. -I"$(PTO_INCLUDE)" \
  $(foreach folder,include pkg_inc pkg_inc/runtime pkg_inc/profiling,-I"$(ASCEND_HOME_PATH)/$(folder)")
CANN_LIBRARIES = -L"$(ASCEND_HOME_PATH)/lib64" -Wl,-rpath,"$(ASCEND_HOME_PATH)/lib64" \
  -lascendcl -lruntime $(HCCL)
DEVICE_FLAGS = --cce-aicore-arch=dav-c220 -DMEMORY_BASE \
  -mllvm -cce-aicore-stack-size=0x8000 -mllvm -cce-aicore-function-stack-size=0x8000 \
  -mllvm -cce-aicore-record-overflow=true -mllvm -cce-aicore-dcci-insert-for-scalar=false

lib$(NAME).so: launch.cpp library.cpp constants.bin $(HEADERS)
	bisheng -fPIC -shared -xcce -O2 -std=gnu++17 $(DEVICE_FLAGS) $(COLLECTIVES) $(CANN_INCLUDES) \
	  $(BISHENG_FLAGS) launch.cpp -o $@ $(CANN_LIBRARIES)

device.out: main.cpp lib$(NAME).so
	$(CXX) -std=c++17 -O2 -pthread $(CXXFLAGS) $(COLLECTIVES) -isystem "$(ASCEND_HOME_PATH)/include" \
	  main.cpp -o $@ -L. -l$(NAME) -Wl,-rpath,'$$ORIGIN' $(CANN_LIBRARIES)

# Without CANN. The kernels are compiled in PARTS, side by side.
ON_HOST = $(CXX) -std=c++23 -pthread $(CXXFLAGS) $(COLLECTIVES) -DWITHOUT_CANN -I.
WITH_PTO = $(ON_HOST) -include stdint.h -include stddef.h -isystem "$(PTO_INCLUDE)"
ON_MOCKS = $(WITH_PTO) -D_DEBUG -D__COSTMODEL -D__NPU_ARCH__=2201 -DPTO_COMM_NOT_SUPPORTED
OPTIMISE ?= -O1

simulate.out: main.cpp library.cpp constants.bin $(PARTS:%=simulated_%.o)
	$(ON_HOST) main.cpp library.cpp $(filter %.o,$^) -o $@

simulated_%.o: simulate.cpp $(HEADERS)
	$(WITH_PTO) $(OPTIMISE) -fwrapv -fno-strict-aliasing -D__CPU_SIM -DPTO_CPU_SIM_ENABLE_BF16 \
	  -DPART=$* -c $< -o $@

legality.out: legality.cpp $(PARTS:%=mocked_%.o)
	$(ON_HOST) $^ -o $@

mocked_%.o: simulate.cpp $(HEADERS)
	$(ON_MOCKS) -O0 -D__DAV_CUBE__ -D__DAV_VEC__ -DPART=$* -c $< -o $@

passes: host_pass $(PARTS:%=vector_pass_%) $(PARTS:%=cube_pass_%)
	@echo "The host, vector and cube passes compile."

# This uses CANN's own ACL and HCCL headers, if they are in ACL_INCLUDE.
host_pass:
	$(ON_MOCKS) $(if $(wildcard $(ACL_INCLUDE)/acl/acl.h),-UWITHOUT_CANN -isystem "$(ACL_INCLUDE)") \
	  -fsyntax-only passes.cpp

vector_pass_%:
	$(ON_MOCKS) -fsyntax-only -D__DAV_VEC__ -DPART=$* passes.cpp

cube_pass_%:
	$(ON_MOCKS) -fsyntax-only -D__DAV_CUBE__ -DPART=$* passes.cpp
