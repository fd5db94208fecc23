# It names no GPU: sortie tells the compiler its targets.
GPUCC ?= nvcc

heat: heat.cu
	$(GPUCC) -O2 -std=c++14 $< -o $@
