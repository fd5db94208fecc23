"""Names the MPI that mpi4py is built on, and then uses it. It prints what probe.h describes."""

import importlib
import importlib.util
import socket
import sys


def say(fields: str) -> None:
    sys.stdout.write(f"probe|host={socket.gethostname()}|{fields}\n")
    sys.stdout.flush()


if importlib.util.find_spec("mpi4py") is None:
    say(f"absent={sys.executable} has no mpi4py")
    sys.exit()

# The library is named first, since one that does not suit the launcher ends the rank in Init.
importlib.import_module("mpi4py").rc(initialize=False)
MPI = importlib.import_module("mpi4py.MPI")
say("library=" + MPI.Get_library_version().strip("\0").splitlines()[0])
MPI.Init()
say(f"done=1|ranks={MPI.COMM_WORLD.allreduce(1)}|name={sys.executable}")
MPI.Finalize()
