"""Runs code that names the device "cuda" outright, such as Megatron's schedules, under `allow_cpu()`."""

from turbofan.megatron._cpu import CpuForCuda as cuda_on_cpu

__all__ = ["cuda_on_cpu"]
