"""The size of exported policies on a Cortex-M4, and their self-tests on an emulated one.

    python benchmarks/c_export.py

It needs arm-none-eabi-gcc with newlib, and qemu-system-arm.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import upswing

POLICIES: dict[str, dict[str, Any]] = {
    "Pendulum": {"env": "Pendulum-v1"},
    "CartPole": {"env": "CartPole-v1"},
    "Pendulum, with a Beta distribution": {"env": "Pendulum-v1", "distribution": "beta"},
    "Pendulum, with a GRU": {"env": "Pendulum-v1", "memory": "gru"},
}
GCC = "arm-none-eabi-gcc -std=c99 -Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
LINK = f"{GCC} -nostartfiles --specs=nano.specs"
# It turns the floating-point unit on, and leaves QEMU by semihosting, with the code 0 only if nothing failed.
FIRMWARE = r"""
int policy_self_test(void);
void start(void)
{
    *(volatile unsigned *)0xE000ED88 |= 0xFu << 20;
    unsigned reason = policy_self_test() ? 0x20023 : 0x20026;
    __asm__ volatile("mov r1, %0; mov r0, #0x18; bkpt 0xAB" : : "r"(reason) : "r0", "r1");
}
__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20100000, start};
"""


def measure(policy: upswing.Policy, folder: Path) -> list[object]:
    def run(command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command.split(), cwd=folder, check=check, stdout=subprocess.PIPE, text=True, timeout=60)

    def flash(file: str) -> int:
        return sum(map(int, run(f"arm-none-eabi-size {file}").stdout.splitlines()[1].split()[:2]))

    [export] = upswing.export_c(policy, folder / "policy.c")
    (folder / "firmware.c").write_text(FIRMWARE)
    run(f"{GCC} -fstack-usage -c policy.c")
    run(f"{LINK} -e policy_act policy.o -lm -o linked")
    run(f"{LINK} -e start -Wl,--section-start=.vectors=0 firmware.c policy.o policy_test.c -lm -o firmware")
    failed = run("qemu-system-arm -M mps2-an386 -display none -semihosting -kernel firmware", check=False).returncode
    stack = sum(int(line.split()[1]) for line in (folder / "policy.su").read_text().splitlines())
    said = export.footprint
    sizes = said.constants + said.code, flash("policy.o"), flash("linked"), said.stack, stack, said.memory
    return [*(f"{size:,}" for size in sizes), "fails" if failed else "passes"]


if __name__ == "__main__":
    print("| policy | flash, as printed | measured | linked | stack, as printed | measured | memory | self-test |")
    for name, settings in POLICIES.items():
        policy = upswing.train(steps=20_000, score_episodes=0, progress=False, **settings).policy
        with tempfile.TemporaryDirectory() as scratch:
            print("", name, *measure(policy, Path(scratch)), "", sep=" | ", flush=True)
