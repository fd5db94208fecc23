# Each probe is a package of packages.toml, which makes one of these programs. sortie passes the
# compilers, their flags and the GPU targets, as it does to any makefile.

# Notes the name and the version of a compiler.
version = $(1) --version 2>&1 | grep -m1 '[0-9]\.[0-9]' | \
    sed 's|^\($(notdir $(firstword $(1))) \)*|$(notdir $(firstword $(1))): |' >>compilers

doctor-cpu: cpu.cpp fill.c
	$(CC) $(CFLAGS) -O2 -fPIC -c fill.c
	$(CXX) $(CXXFLAGS) -O2 -c cpu.cpp
	$(CXX) $(CXXFLAGS) $(LDFLAGS) cpu.o fill.o -o $@ $(LDLIBS)
	$(call version,$(CC))
	$(call version,$(CXX))

doctor-mpi: mpi.cpp
	$(CXX) $(CXXFLAGS) $(LDFLAGS) -O2 mpi.cpp -o $@ $(LDLIBS)

doctor-gpu: gpu.cpp device-$(BACKEND)
	$(CXX) $(CXXFLAGS) $(LDFLAGS) -O2 gpu.cpp -o $@ -L. -ldoctor-device $(LDLIBS)

doctor-gpu-mpi: gpu-mpi.cpp
	$(CXX) $(CXXFLAGS) $(LDFLAGS) -O2 gpu-mpi.cpp -o $@ -ldoctor-device -ldl $(LDLIBS)

device-cuda:
	nvcc $(addprefix -ccbin ,$(CUDAHOSTCXX)) -shared -Xcompiler -fPIC device.cu -o libdoctor-device.so
	$(call version,nvcc)

device-hip:
	hipcc $(HIPFLAGS) -shared -fPIC device.cu -o libdoctor-device.so
	$(call version,hipcc)

device-sycl:
	$(CXX) $(CXXFLAGS) $(if $(findstring acpp,$(CXX)),,-fsycl) -std=c++17 -O2 -shared -fPIC device-sycl.cpp -o libdoctor-device.so
	$(call version,$(CXX))

install:
	mkdir -p "$(PREFIX)/bin" "$(PREFIX)/lib"
	cp doctor-* "$(PREFIX)/bin"
	$(if $(wildcard *.so),cp *.so "$(PREFIX)/lib")
	$(if $(wildcard compilers),cp compilers "$(PREFIX)")
