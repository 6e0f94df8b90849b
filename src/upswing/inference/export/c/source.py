"""The exported source file, which joins the stages, and the flash and RAM that it needs."""

import re
from dataclasses import dataclass

import numpy as np

from upswing.inference.export.c import stages
from upswing.inference.export.c.interface import Interface
from upswing.inference.export.c.routines import routines_for
from upswing.inference.export.c.syntax import MARK, Constants, comment, function, literal, loop, quoted
from upswing.maths.outliers import LARGEST
from upswing.networks.encoder import KNEE
from upswing.networks.heads import BoxHead
from upswing.networks.previous_action import first_action

# Bytes on a Cortex-M4, fitted to what arm-none-eabi-gcc -Os makes.
_CODE_PER_STATEMENT, _CODE_PER_LOOP, _STACK_FRAMES = 16, 36, 256

_REQUIREMENTS = """\
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Compile this file without -ffast-math, -ffinite-math-only or -Ofast, which remove its checks for NaN."
#endif
typedef char int_must_have_32_bits[sizeof(int) >= 4 ? 1 : -1];"""


@dataclass(frozen=True)
class Footprint:
    """What an exported policy needs, in bytes. `code` and `stack` are estimates for a Cortex-M4, without libm's."""

    constants: int
    code: int
    stack: int
    memory: int
    """The size of the struct that the caller keeps between steps, or 0."""

    @property
    def flash(self) -> str:
        total = self.constants + self.code
        return f"about {total:,} bytes ({self.constants:,} of constants, and the rest code), plus any of libm"

    @property
    def ram(self) -> str:
        memory = f", {self.memory:,} for each memory struct" * bool(self.memory)
        return f"about {self.stack:,} bytes of stack{memory}, and no heap or static data"


def source(names: Interface) -> tuple[str, Footprint]:
    policy, constants = names.policy, Constants()
    functions = stages.encode(names, constants)
    network, floats = stages.network(names, constants)
    functions.append(network)
    for head in policy.heads:
        if isinstance(head, BoxHead):
            functions += stages.numbers(names, constants, head)
        else:
            functions += stages.choices(names, constants, head)
    functions += [*_history(names, constants), *_act(names)]
    code = "\n\n".join(functions)
    routines, routine_bytes = routines_for(code)
    parts = [
        f"{MARK}\n"
        + comment(f"Start reading at {names.prefix}_act_checked, at the end. The header says how to use it."),
        f'#include "{names.header_name}"\n\n#include <math.h>',
        _REQUIREMENTS,
        "/* ---- Constants. Each is written so that it is read back as exactly the trained value. ---- */",
        *_scalars(names),
        *constants.definitions,
        "/* ---- Arithmetic ---- */",
        *routines,
        "/* ---- The policy ---- */",
        code + "\n",
    ]
    floats += policy.feature_size + len(policy.actor.output.bias) + policy.history.width
    statements, loops = (len(re.findall(pattern, code, re.MULTILINE)) for pattern in (";$", r"^ +for \("))
    code_bytes = routine_bytes + _CODE_PER_STATEMENT * statements + _CODE_PER_LOOP * loops
    return "\n\n".join(parts), Footprint(constants.bytes, code_bytes, 4 * floats + _STACK_FRAMES, names.memory_size)


def _scalars(names: Interface) -> list[str]:
    encoder, scalars = names.policy.encoder, []
    if encoder.moments.mean.size:
        scalars.append(("LARGEST", LARGEST, "Readings are cut here, so that their differences are finite."))
        if encoder.normalise:
            scalars.append(("KNEE", KNEE, "A reading is compressed beyond this many standard deviations."))
            scalars.append(("TAIL", float(encoder.tail), "The slope just beyond the knee: 1, or 0 to clip there."))
    return [f"{comment(about)}\nstatic const float {name} = {literal(value)};" for name, value, about in scalars]


def _history(names: Interface, constants: Constants) -> list[str]:
    """As `History.begin` and `History.follow`."""
    history, prefix = names.policy.history, names.prefix
    if not history:
        return []
    parameters, remember, reset = [], [], []
    if earlier := history.frames - 1:
        parameters.append(f"const {prefix}_observation *observation")
        if earlier > 1:
            shift = "memory->earlier[i] = memory->started ? memory->earlier[i + 1] : *observation;"
            remember.append(loop(earlier - 1, shift))
        remember += [f"memory->earlier[{earlier - 1}] = *observation;", "memory->started = 1;"]
        reset.append("memory->started = 0;")
    if history.width:
        parameters.append("const float *next_state")
        remember.append(loop(history.width, "memory->state[i] = next_state[i];"))
        reset.append(loop(history.width, "memory->state[i] = 0.0f;"))
    for number, field in enumerate(names.previous.values()):
        about = f"What counts as the previous {quoted(field.leaf.name)} at an episode's start."
        values = np.ravel(first_action(names.policy.action_layout)[field.leaf.name])
        first = constants.add(f"FIRST_ACTION_{number}", about, values, field.c_type)
        reset.append(loop(field.leaf.size, f"memory->previous_action.{field.name}[i] = {first}[i];"))
    signature = f"static void remember({', '.join(parameters)}, {prefix}_memory *memory)"
    functions = [function("Keep what the next step needs of this one.", signature, remember)] if remember else []
    return [*functions, function("", f"void {prefix}_reset({prefix}_memory *memory)", reset)]


def _act(names: Interface) -> list[str]:
    policy, upper, history = names.policy, names.upper, names.policy.history
    outputs, earlier = len(policy.actor.output.bias), history.frames - 1
    body = [f"float features[{policy.feature_size}] = {{0.0f}};", f"float outputs[{outputs}];"]
    finite, state = f"!all_finite(outputs, {outputs})", ""
    if history.width:
        body.append(f"float next_state[{history.width}];")
        finite, state = f"{finite} || !all_finite(next_state, {history.width})", "memory->state, next_state, "
    body.append("")
    if earlier:
        frame = "(void)encode(memory->started ? &memory->earlier[frame] : observation, frame, features);"
        body.append(loop(earlier, frame, index="frame"))
    body.append(f"unsigned status = encode(observation, {f'{earlier}, ' * bool(earlier)}features);")
    if names.previous:
        body.append("status |= encode_previous(&memory->previous_action, features);")
    if policy.correction and policy.action_layout.options:
        body.append("int unusual = 0; /* Far from all that training saw, the controller's choices stand. */")
        if policy.encoder.normalise and (readings := policy.encoder.moments.mean.size):
            body.append(loop(readings, "unusual |= fabsf(features[i]) > UNUSUAL[i];"))
    body += [f"run_network(features, {state}outputs);", f"if ({finite}) {{", f"    status |= {upper}_OVERFLOW;", "}"]
    if earlier or history.width:
        kept = "observation, " * bool(earlier) + "next_state, " * bool(history.width)
        body += [f"if (status == {upper}_OK) {{", f"    remember({kept}memory);", "}"]
    if policy.correction:
        body += [f"if (status != {upper}_OK) {{", "    /* Outputs of 0 leave the controller's action as it is. */"]
    else:
        body += [f"if (status & {upper}_OVERFLOW) {{", "    /* Outputs of 0 give the neutral action. */"]
    body += [f"    for (int i = 0; i < {outputs}; i++) {{", "        outputs[i] = 0.0f;", "    }", "}"]
    for head in policy.heads:
        if isinstance(head, BoxHead):
            body.append(f"set_numbers({'observation, ' * bool(policy.correction)}outputs, action);")
        else:
            observation = "observation, " * bool(policy.correction or policy.masked)
            status = ", unusual" * bool(policy.correction) + ", &status" * policy.masked
            body.append(f"set_choices({observation}&outputs[{outputs - head.outputs}], action{status});")
    if names.previous:
        body.append("memory->previous_action = *action;")
    call = f"(void){names.prefix}_act_checked(observation, action{', memory' * bool(history)});"
    return [
        function("", f"unsigned {names.prefix}_act_checked({names.parameters})", [*body, "return status;"]),
        function("", f"void {names.prefix}_act({names.parameters})", [call]),
    ]
