#!/bin/bash
# Submit from a shell in which `python` has mdfe-search, with the arguments of `python -m search.run`:
#   sbatch search.sbatch nla --data /data/VeRi
#   sbatch --nodes=4 --gres=gpu:2 search.sbatch nla --data /data/VeRi
# Add your cluster's --partition and --account below, or on the command line.
#SBATCH --job-name=mdfe-search
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=12:00:00
# Ten minutes before the time limit, trials finish their epoch and write a checkpoint, and the job is requeued.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

exec python -m search.slurm --job "$@"
