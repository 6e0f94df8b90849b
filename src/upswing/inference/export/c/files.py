"""Deciding whether a policy can be exported as C, naming its files, and writing them."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from upswing.core import references
from upswing.core.errors import StorageError, UpswingError
from upswing.core.types import PathLike
from upswing.inference.export.c.interface import Interface
from upswing.inference.export.c.source import Footprint, source
from upswing.inference.export.c.syntax import MARK, quoted
from upswing.inference.export.c.vectors import STEPS, self_test
from upswing.networks.layers import UserNetwork
from upswing.networks.policy import Policy
from upswing.networks.recurrent import UserCell
from upswing.networks.team import Team
from upswing.storage.files import replacing, writing


@dataclass(frozen=True)
class CExport:
    """One policy's files, and what it needs on a device. As text, it is what `upswing export` prints."""

    source: Path
    header: Path
    test: Path
    footprint: Footprint
    summary: str

    def __str__(self) -> str:
        return self.summary


def export_c(policy: Policy | Team, path: PathLike) -> list[CExport]:
    """Write the deterministic policy as C99: for `tank.c`, also `tank.h` and the test vectors in `tank_test.c`.

    A team is one set of files for each group, with the group's name after the stem. The result has one entry a set.
    """
    if not isinstance(policy, Policy | Team):
        raise UpswingError(f"export_c takes run.policy or load_policy(path), not a {type(policy).__name__}.")
    path = Path(path).expanduser()
    if path.suffix != ".c" or not re.fullmatch(r"[A-Za-z][\w.-]*", path.stem, re.ASCII) or path.stem.lower() == "math":
        raise StorageError(
            f"{quoted(path.name)} cannot name the C files and their functions. Give a name like tank.c: a letter, then "
            "letters, digits or underscores, and not math.c, whose header would hide the standard one."
        )
    exports, contents = [], dict[Path, str]()
    for file, own in _sources(jax.device_get(policy), path).items():
        _require_exportable(own)
        export, texts = _translate(own, file)
        exports.append(export)
        contents |= texts
    for file in contents:
        _require_replaceable(file)
    # No file takes its place until all are written, so a full disk cannot leave a new header beside an old source.
    with contextlib.ExitStack() as stack:
        for file, text in contents.items():
            stack.enter_context(replacing(file)).write_bytes(text.encode("ascii"))
    return exports


def _sources(policy: Policy | Team, path: Path) -> dict[Path, Policy]:
    if isinstance(policy, Policy):
        return {path: policy}
    sources, taken = {}, set[str]()
    for group, own in policy.policies.items():
        first = stem = f"{path.stem}_{_word(group)}"
        count = 1
        # Names must differ in more than their case, for the header's constants and for some file systems.
        while taken & (stems := {stem.lower(), f"{stem.lower()}_test"}):
            count += 1
            stem = f"{first}_{count}"
        taken |= stems
        sources[path.with_stem(stem)] = own
    return sources


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _require_exportable(policy: Policy) -> None:
    parts = [f"the image '{image.name}'" for image in policy.encoder.image_leaves]
    if isinstance(policy.actor.body, UserNetwork):
        parts.append(f"your network {references.short_name(str(policy.network_name))}")
    if isinstance(policy.actor.memory, UserCell):
        parts.append(f"your recurrent cell {references.short_name(policy.memory_name)}")
    if parts:
        raise UpswingError(
            f"C export cannot write {' or '.join(parts)}. It takes vector observations, the built-in layers, and gru "
            "or lstm memory. Export this policy as ONNX."
        )
    if not all(np.isfinite(array).all() for array in jax.tree.leaves((policy.actor, policy.encoder.moments))):
        raise UpswingError("The policy has weights that are NaN or infinite. Export one from before training diverged.")


def _require_replaceable(file: Path) -> None:
    with writing(file):
        if file.exists() and not file.read_bytes().startswith(MARK.encode()):
            raise StorageError(
                f"{file} exists and upswing did not write it, so nothing was written. Give another name."
            )


def _translate(policy: Policy, file: Path) -> tuple[CExport, dict[Path, str]]:
    header, test = file.with_suffix(".h"), file.with_stem(f"{file.stem}_test")
    names = Interface(policy, _word(file.stem), header.name)
    (code, footprint), (vectors, vector_bytes) = source(names), self_test(names)
    rows = [("input", f"{field.declaration}: {field.about}") for field in names.inputs.values()]
    rows += [("output", f"{field.declaration}: {field.about}") for field in names.outputs.values()]
    rows += [("call", f"void {names.prefix}_act({names.parameters})")]
    rows += [("flash", footprint.flash), ("RAM", footprint.ram)]
    rows += [("test", f"{names.prefix}_self_test() runs {STEPS} vectors, which take {vector_bytes:,} bytes of flash")]
    rows += [("faults", f"The action is always within its space, and {names.prefix}_act_checked returns these flags.")]
    rows += [("", f"{flag}: {text}") for flag, text in names.faults().items()]
    summary = "\n".join([*map(str, (file, header, test)), *(f"{label:<8}{text}" for label, text in rows)])
    needs = f"Flash on a Cortex-M4: {footprint.flash}. RAM: {footprint.ram}."
    return CExport(file, header, test, footprint, summary), {file: code, header: names.header(needs), test: vectors}
