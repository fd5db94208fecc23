# The Kokkos probe, built as a project that uses Kokkos is.
cmake_minimum_required(VERSION 3.16)
project(doctor CXX)
find_package(Kokkos REQUIRED)
add_executable(doctor-kokkos kokkos.cpp)
target_link_libraries(doctor-kokkos Kokkos::kokkos)
install(TARGETS doctor-kokkos DESTINATION bin)
