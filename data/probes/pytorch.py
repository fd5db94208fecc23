"""Computes with PyTorch on this rank's own device, and sums over all ranks.

The argument is the job's backend. It prints what probe.h describes.
"""

import importlib
import importlib.util
import os
import socket
import sys
from typing import NoReturn


def say(fields: str) -> None:
    sys.stdout.write(f"probe|host={socket.gethostname()}|{fields}\n")
    sys.stdout.flush()


def stop(fields: str, status: int = 1) -> NoReturn:
    say(fields)
    sys.exit(status)


if importlib.util.find_spec("torch") is None:
    stop(f"absent={sys.executable} has no PyTorch", 0)

torch = importlib.import_module("torch")
dist = importlib.import_module("torch.distributed")
backend, library = sys.argv[1], f"PyTorch {torch.__version__}"
say(f"library={library}")

device, name, identity = torch.device("cpu"), "the CPU", ""
if backend != "cpu":
    built = "hip" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    if built != backend:
        stop(f"unsuited={library} is built for {built}, and the GPUs need {backend}")
    index, seen = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= seen:
        stop(f"error=local rank {index} has no GPU of its own: {library} sees {seen}")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    properties = torch.cuda.get_device_properties(device)
    marks = (getattr(properties, key, "") for key in ("uuid", "pci_bus_id"))
    name, identity = properties.name, "".join(map(str, marks))

# Every entry of the product is 64 * (rank + 1), which needs no rounding.
rank = int(os.environ["RANK"])
try:
    ones = torch.ones(64, 64, device=device)
    product = ones @ (ones * (rank + 1))
    is_right = bool((product == 64 * (rank + 1)).all())
except RuntimeError as error:
    if "no kernel image" in str(error) or "invalid device function" in str(error):
        targets = " ".join(torch.cuda.get_arch_list())
        stop(f"unsuited={library} has no code for the {name}, only for {targets}")
    raise
if not is_right:
    stop(f"error=a product of matrices on {name} is wrong")

dist.init_process_group("gloo" if backend == "cpu" else "nccl")
ranks = dist.get_world_size()
dist.all_reduce(product)
expected = 32 * ranks * (ranks + 1)
if not (product == expected).all():
    stop(f"error=the sum is {product[0, 0].item()}, and should be {expected}")
through = "rccl" if backend == "hip" else dist.get_backend()
say(f"done=1|ranks={ranks}|name={name}|device={identity}|backend={through}")
dist.destroy_process_group()
