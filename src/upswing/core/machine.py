"""The cores and the memory that this process may use."""

import os

import psutil


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    return psutil.virtual_memory().available
