! Adds the numbers from 1 to 1000, shared among the ranks.
program tally
  use mpi
  implicit none
  integer :: rank, ranks, error, i
  double precision :: part, total

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  part = sum([(dble(i), i = rank + 1, 1000, ranks)])
  call MPI_Reduce(part, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD, error)
  if (rank == 0) then
    print '(a, i0)', 'ranks = ', ranks
    print '(a, d13.6)', 'total = ', total
  end if
  call MPI_Finalize(error)
end program tally
