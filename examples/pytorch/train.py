"""Fits a small network to a known function, on as many ranks as it is given.

Nothing here knows of sortie or Slurm: it reads the variables that torchrun would set.
"""
# mypy: disable-error-code="import-not-found"

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CHECKPOINT = Path("checkpoints/last.pt")


def samples(count: int, seed: int) -> TensorDataset:
    x = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return TensorDataset(x, torch.sin(3 * x[:, :1]) * x[:, 1:])


def save(state: object) -> None:
    """A job may be killed at any moment, so the file is replaced only by a whole one."""
    CHECKPOINT.parent.mkdir(exist_ok=True)
    partial = CHECKPOINT.with_suffix(".partial")
    torch.save(state, partial)
    os.replace(partial, CHECKPOINT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    # Together with the seeds, these make every run give the same bits.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(args.seed)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    done = 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]

    data = samples(4096, seed=0)
    sampler = DistributedSampler(data, seed=args.seed)
    batch_size = max(128 // dist.get_world_size(), 1)
    loader = DataLoader(data, batch_size, sampler=sampler, num_workers=1)
    parallel = DistributedDataParallel(model)
    for epoch in range(done + 1, args.epochs + 1):
        # The order depends on the epoch alone, so a run that goes on sees the same batches.
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(parallel(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: batch loss {loss.item():.6f}")
            weights, moments = model.state_dict(), optimizer.state_dict()
            save({"epoch": epoch, "model": weights, "optimizer": moments})

    if dist.get_rank() == 0:
        x, y = (part.to(device) for part in samples(1024, seed=1).tensors)
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(x), y)
        result = {
            "loss": loss.item(),
            "device": loss.device.type,
            "ranks": dist.get_world_size(),
        }
        Path("result.json").write_text(json.dumps(result))
        print(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
