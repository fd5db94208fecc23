cmake_minimum_required(VERSION 3.16)
project(pi CXX)

find_package(MPI REQUIRED)
find_package(Kokkos REQUIRED)

add_executable(pi pi.cpp)
target_link_libraries(pi MPI::MPI_CXX Kokkos::kokkos)
install(TARGETS pi)
