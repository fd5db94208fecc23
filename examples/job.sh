#!/bin/bash
#SBATCH --account=project_465000001 --partition=standard-g
#SBATCH --nodes=2 --gpus-per-node=8 --time=1:00:00
#SBATCH --ntasks-per-node=8 --cpus-per-task=8

# This script has a mistake, for `sortie check --site lumi` to find.
srun ./solver input
