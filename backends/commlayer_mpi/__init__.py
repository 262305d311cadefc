"""The adapter for MPI, through mpi4py."""

from commlayer_mpi.adapter import Mpi

__all__ = ["Mpi"]
