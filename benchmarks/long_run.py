"""Does memory stay flat? Resident memory along a run ten times the default length, on both paths."""

import tempfile

import psutil

import upswing

STEPS = 1_000_000


def megabytes_by_tenth(backend: str) -> list[int]:
    readings: dict[int, int] = {}

    def read(update: upswing.Update) -> None:
        readings[min(10 * update.step // STEPS, 9)] = psutil.Process().memory_info().rss // 2**20

    with tempfile.TemporaryDirectory() as folder:
        settings = {"backend": backend, "preset": False, "report": False, "progress": False}
        upswing.train("Pendulum-v1", steps=STEPS, out=folder, callback=read, **settings)
    return list(readings.values())


if __name__ == "__main__":
    for backend in ("auto", "gymnasium"):
        print(f"backend {backend}: MB at the end of each tenth", *megabytes_by_tenth(backend), flush=True)
