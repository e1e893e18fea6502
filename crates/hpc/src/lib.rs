//! Slurm and PBS clusters as pools.
