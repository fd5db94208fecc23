# Uses MPI and OpenMP where they are found. `make MPICC=` builds without MPI.

CFLAGS ?= -O2 -g -Wall

# $(call finds,COMPILER,HEADER) is COMPILER if it can build a program that includes HEADER.
finds = $(shell echo 'int main(void) { return 0; }' | \
	$(1) -include $(2) -x c - -o /dev/null 2>/dev/null && echo '$(1)')

# Cray's cc has MPI built in; elsewhere it comes with a wrapper.
ifeq ($(origin MPICC),undefined)
MPICC := $(or $(call finds,$(CC),mpi.h),$(call finds,mpicc,mpi.h))
endif
COMPILER = $(or $(MPICC),$(CC))
MPI = $(if $(MPICC),-DHEAT_MPI)
OPENMP = $(if $(call finds,$(COMPILER) -fopenmp,omp.h),-fopenmp,-Wno-unknown-pragmas)

heat: heat.c world.c world.h
	$(COMPILER) -std=c11 $(MPI) $(OPENMP) $(CFLAGS) $(LDFLAGS) heat.c world.c -lm -o $@

.PHONY: clean
clean:
	rm -f heat
