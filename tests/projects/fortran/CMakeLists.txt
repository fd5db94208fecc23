cmake_minimum_required(VERSION 3.18)
project(tally LANGUAGES Fortran)

find_package(MPI REQUIRED)
add_executable(tally tally.f90)
target_link_libraries(tally PRIVATE MPI::MPI_Fortran)
install(TARGETS tally)
