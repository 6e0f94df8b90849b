"""Pools of host envs, which are stepped from Python, in this process or in workers."""
