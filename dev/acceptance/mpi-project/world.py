"""Each rank prints the size of its world."""

import sys

from mpi4py import MPI  # type: ignore[import-not-found]

sys.stdout.write(f"world of {MPI.COMM_WORLD.allreduce(1)}\n")
