# make device     builds with CANN's compiler, and runs the test vectors on card 0
# make simulate   runs them on Huawei's CPU simulator; needs g++ 14 or later
# make legality   compiles the device's instructions against mock intrinsics; needs the same
# make passes     compiles the kernel as each of CANN's three passes sees it; needs the same
#
# PTO_INCLUDE is the folder that holds pto/pto-inst.hpp.
ASCEND_HOME_PATH ?= /usr/local/Ascend/ascend-toolkit/latest
PTO_INCLUDE ?= $(ASCEND_HOME_PATH)/include

SOURCES = main.cpp arguments.h host.h kernel.h support.h
ON_HOST = $(CXX) -std=c++23 -include stdint.h -include stddef.h -isystem "$(PTO_INCLUDE)" -pthread
ON_MOCKS = $(ON_HOST) -D_DEBUG -D__COSTMODEL -D__NPU_ARCH__=2201 -DPTO_COMM_NOT_SUPPORTED

.PHONY: device simulate legality passes
device simulate legality: %: %.out
	./$<

device.out: launch.cpp $(SOURCES)
	bisheng -xcce -std=gnu++17 -O2 --cce-aicore-arch=dav-c220 -DMEMORY_BASE \
	  -I"$(PTO_INCLUDE)" -I"$(ASCEND_HOME_PATH)/include" -I"$(ASCEND_HOME_PATH)/pkg_inc/runtime" \
	  -I"$(ASCEND_HOME_PATH)/pkg_inc" -c launch.cpp -o launch.o
	bisheng -std=gnu++17 -O2 --cce-fatobj-link launch.o main.cpp -o $@ \
	  -L"$(ASCEND_HOME_PATH)/lib64" -lascendcl -lruntime -lstdc++

simulate.out: simulate.cpp simulator.h $(SOURCES)
	$(ON_HOST) -O1 -fwrapv -fno-strict-aliasing -D__CPU_SIM -DPTO_CPU_SIM_ENABLE_BF16 \
	  main.cpp simulate.cpp -o $@

legality.out: simulate.cpp mock_device.h $(SOURCES)
	$(ON_MOCKS) -O0 -D__DAV_CUBE__ -D__DAV_VEC__ main.cpp simulate.cpp -o $@

passes:
	$(ON_MOCKS) -fsyntax-only passes.cpp
	$(ON_MOCKS) -fsyntax-only -D__DAV_VEC__ passes.cpp
	$(ON_MOCKS) -fsyntax-only -D__DAV_CUBE__ passes.cpp
	@echo "The host, vector and cube passes compile."
