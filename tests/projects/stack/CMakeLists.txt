cmake_minimum_required(VERSION 3.16)
project(stack C CXX)

find_package(MPI REQUIRED)
find_package(Kokkos REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(yaml-cpp REQUIRED)
find_library(METIS metis REQUIRED)

add_executable(stack stack.cpp)
target_include_directories(stack PRIVATE ${HDF5_INCLUDE_DIRS})
target_link_libraries(stack MPI::MPI_CXX Kokkos::kokkos ${HDF5_LIBRARIES} yaml-cpp::yaml-cpp ${METIS})
install(TARGETS stack)
