"""The stages of the exported C, as functions written for one policy: encode, run the network, and set the action."""

import numpy as np

from upswing.core.spaces import MASK, Leaf
from upswing.inference.export.c.interface import Interface
from upswing.inference.export.c.syntax import Constants, function, literal, loop, plus, quoted
from upswing.networks.correction import DECISIVE
from upswing.networks.encoder import KNEE, encoded_size
from upswing.networks.heads import BoxHead, ChoiceHead
from upswing.networks.layers import MLP, Dense
from upswing.networks.previous_action import is_previous
from upswing.networks.recurrent import GRU, LSTM


def encode(names: Interface, constants: Constants) -> list[str]:
    """As `Encoder.centred` and then `Encoder.__call__`, for one frame and for any previous action."""
    encoder, start = names.policy.encoder, 0
    functions = [_put_reading(names, constants)] if encoder.moments.mean.size else []
    readings, previous = list[str](), list[str]()
    for discrete, statements in ((False, _encode_box), (True, _encode_discrete)):
        for number, leaf in enumerate(leaf for leaf in encoder.flat if leaf.discrete == discrete):
            frames, width = encoder.frames_of(leaf), encoded_size([leaf])
            first = plus(start, f"frame * {width}") if frames > 1 else str(start)
            (previous if is_previous(leaf) else readings).extend(statements(names, constants, leaf, number, first))
            start += frames * width

    def checked(about: str, name: str, source: str, body: list[str]) -> str:
        signature = f"static unsigned {name}(const {names.prefix}_{source}, float *features)"
        return function(about, signature, [f"unsigned status = {names.upper}_OK;", *body, "return status;"])

    about = "Stage 1: from readings to features, which start as zeros. A discrete reading sets one of its options to 1."
    frame = ", int frame" * (encoder.frames > 1)
    functions.append(checked(about, "encode", f"observation *observation{frame}", readings))
    if previous:
        functions.append(checked("The same for the previous action.", "encode_previous", "action *previous", previous))
    return functions


def _source_of(names: Interface, leaf: Leaf) -> tuple[str, str]:
    """The i-th element of one of the encoder's leaves, and its C type."""
    struct, fields = ("previous", names.previous) if is_previous(leaf) else ("observation", names.inputs)
    return f"{struct}->{fields[leaf.name].name}[i]", fields[leaf.name].c_type


def _encode_box(names: Interface, constants: Constants, leaf: Leaf, number: int, first: str) -> list[str]:
    value, c_type = _source_of(names, leaf)
    value = _controller_numbers(names).get(leaf.name, value)
    if np.any(origin := names.policy.encoder.origins.get(leaf.name, 0)):
        about = f"The large offset of {quoted(leaf.name)}, which is subtracted before a float would lose digits."
        wide = value if c_type == "double" else f"(double){value}"
        value = f"narrow({wide} - {constants.add(f'ORIGIN_{number}', about, np.ravel(origin), 'double')}[i])"
    elif c_type != "float":
        value = f"narrow({value})" if c_type == "double" else f"(float){value}"
    index = f"{first} + i".removeprefix("0 + ")
    return [loop(leaf.size, f"status |= put_reading({value}, {index}, features);")]


def _encode_discrete(names: Interface, constants: Constants, leaf: Leaf, number: int, first: str) -> list[str]:
    about = f"each element of the reading {quoted(leaf.name)}."
    low = constants.add(f"LOWEST_{number}", f"The lowest value of {about}", leaf.low, "int")
    high = constants.add(f"HIGHEST_{number}", f"The highest value of {about}", leaf.high, "int")
    return [
        f"for (int i = 0, first = {first}; i < {leaf.size}; i++) {{",
        f"    const int value = {_source_of(names, leaf)[0]};",
        f"    if (value >= {low}[i] && value <= {high}[i]) {{",
        f"        features[first + (value - {low}[i])] = 1.0f;",
        "    } else {",
        f"        status |= {names.upper}_BAD_READING;",
        "    }",
        f"    first += {high}[i] - {low}[i] + 1;",
        "}",
    ]


def _controller_numbers(names: Interface) -> dict[str, str]:
    """As `with_legal_controller`: the i-th number of each of a controller's Box leaves, by the input's name."""
    values, start = {}, 0
    for leaf in names.policy.action_layout.leaves:
        if (field := names.controller.get(leaf.name)) and not leaf.discrete:
            value = f"saturate(observation->{field.name}[i], LOW[{plus(start)}], HIGH[{plus(start)}])"
            values[field.leaf.name] = f"rintf({value})" if leaf.is_integer else value
            start += leaf.size
    return values


def _put_reading(names: Interface, constants: Constants) -> str:
    encoder, feature = names.policy.encoder, "clip(reading, -LARGEST, LARGEST)"
    if encoder.normalise:
        constants.add("MEAN", "Each reading's mean in training.", encoder.moments.mean)
        about = "What gives each reading an ordinary size, or 0 if it never varied in training."
        constants.add("READING_SCALE", about, np.asarray(encoder.scale))
        if names.policy.correction and names.policy.action_layout.options:
            about = "Each feature's size at 10 standard deviations of its reading."
            constants.add("UNUSUAL", about, KNEE * np.asarray(encoder.gain))
        feature = f"compress(({feature} - MEAN[index]) * READING_SCALE[index])"
    body = ["if (!isfinite(reading)) {", f"    return {names.upper}_BAD_READING;", "}"]
    body += [f"features[index] = {feature};", f"return {names.upper}_OK;"]
    about = "Turn one reading into its feature. A bad one leaves the feature at 0."
    return function(about, "static unsigned put_reading(float reading, int index, float *features)", body)


def network(names: Interface, constants: Constants) -> tuple[str, int]:
    """As `Policy.hidden` and the output layer. Also gives the number of floats that it keeps on the stack."""
    actor, arrays, body = names.policy.actor, {}, []
    assert isinstance(actor.body, MLP)

    def dense(layer: Dense, about: str, source: str, target: str) -> None:
        inputs, outputs = layer.weight.shape
        rows = f"The weights of {about}: {outputs} rows of {inputs}, one row for each output."
        weight = constants.add(f"{target.upper()}_WEIGHT", rows, layer.weight.T)
        bias = constants.add(f"{target.upper()}_BIAS", f"The biases of {about}.", layer.bias)
        body.append(f"dense({weight}, {bias}, {source}, {inputs}, {target}, {outputs});")
        if target != "outputs":
            arrays[target] = outputs

    last, width, state = "features", actor.body.width, ""
    for number, layer in enumerate(actor.body.layers, 1):
        dense(layer, f"hidden layer {number}", last, f"layer_{number}")
        last = f"layer_{number}"
        body.append(f"apply_{actor.body.activation.replace('-', '_')}({last}, {len(layer.bias)});")
    if isinstance(cell := actor.memory, GRU | LSTM):
        dense(cell.from_input, "the recurrent cell's input", last, "from_input")
        dense(cell.from_state, "the recurrent cell's state", "state", "from_state")
        body.append(f"{type(cell).__name__.lower()}(from_input, from_state, state, next_state, {width});")
        body.append(loop(width, f"{last}[i] += next_state[i];"))
        state = "const float *state, float *next_state, "
    dense(actor.output, "the output layer", last, "outputs")
    signature = f"static void run_network(float *features, {state}float *outputs)"
    declarations = [f"float {name}[{size}];" for name, size in arrays.items()]
    return function("Stage 2: from features to outputs.", signature, declarations + body), sum(arrays.values())


def numbers(names: Interface, constants: Constants, head: BoxHead) -> list[str]:
    """As `BoxHead.to_env` or `Correction.box_action`, and then `Policy.in_env_types`."""
    correction = names.policy.correction
    constants.add("LOW", "The least value of each number of the action.", head.low)
    constants.add("HIGH", "The greatest value of each number of the action.", head.high)
    constants.add("CENTRE", "Each number of the action when the network's output is 0.", head.offset)
    if correction:
        about = "The correction, in the env's units, for each unit of the network's output."
        constants.add("SCALE", about, correction.scale(head))
        limit = f"/* This keeps the correction within {correction.limit:g} of the range. */"
        body = [f"const float reach = {literal(correction.reach)}; {limit}"]
        body += ["const float base = isfinite(controller) ? controller : CENTRE[i];"]
        value = "base + SCALE[i] * clip(outputs[i], -reach, reach)"
    else:
        constants.add("SCALE", "What a unit of the network's output is in the env's units.", head.scale)
        if head.family == "squashed":
            constants.add("BOUNDED", "1 for each number that has both bounds.", head.bounded, "unsigned char")
        mode = {
            "gaussian": "outputs[i]",
            "squashed": "BOUNDED[i] ? tanhf(outputs[i]) : outputs[i]",
            "beta": f"2.0f * beta_mean(outputs[i], outputs[{head.dimensions} + i]) - 1.0f",
        }
        body, value = [f"const float u = {mode[head.family]};"], "CENTRE[i] + SCALE[i] * u"
    signature = f"static float number(const float *outputs, int i{', float controller' * bool(correction)})"
    about = "The action's i-th number, in the env's units and within its bounds."
    functions = [function(about, signature, [*body, f"return clip({value}, LOW[i], HIGH[i]);"])]
    body, start = [], 0
    for leaf in head.leaves:
        given = f", {_controller_numbers(names)[names.controller[leaf.name].leaf.name]}" if correction else ""
        value = _in_own_type(names, constants, head, leaf, start, f"number(outputs, {plus(start)}{given})")
        body.append(loop(leaf.size, f"action->{names.outputs[leaf.name].name}[i] = {value};"))
        start += leaf.size
    observation = f"const {names.prefix}_observation *observation, " * bool(correction)
    signature = f"static void set_numbers({observation}const float *outputs, {names.prefix}_action *action)"
    return [*functions, function("Stage 3: from outputs to the action's numbers.", signature, body)]


def _in_own_type(names: Interface, constants: Constants, head: BoxHead, leaf: Leaf, start: int, value: str) -> str:
    c_type, own = names.outputs[leaf.name].c_type, slice(start, start + leaf.size)
    if leaf.is_integer:
        return f"({c_type})rintf({value})"
    if c_type == "float":
        return f"round_to_half({value})" if leaf.dtype == "float16" else value
    if (head.high[own] >= np.array(leaf.low)).all() and (head.high[own] <= np.array(leaf.high)).all():
        return f"(double){value}"
    about, largest = f"bounds of {quoted(leaf.name)}, whose range is too narrow to hold a float.", np.finfo(float).max
    low = constants.add(f"EXACT_LOW_{start}", f"The lower {about}", np.maximum(leaf.low, -largest), "double")
    high = constants.add(f"EXACT_HIGH_{start}", f"The upper {about}", np.minimum(leaf.high, largest), "double")
    return f"clip_double((double){value}, {low}[i], {high}[i])"


def choices(names: Interface, constants: Constants, head: ChoiceHead) -> list[str]:
    """As `Correction.head_start`, and the mode of `ChoiceHead.distribution`."""
    policy, correction, counts = names.policy, names.policy.correction, np.array(head.choices)
    constants.add("OPTIONS", "The number of options of each choice.", counts, "int")
    constants.add("FIRST_LOGIT", "Where each choice's options start.", np.cumsum(counts) - counts, "int")
    constants.add("FIRST_VALUE", "The value of each choice's first option.", head.start, "int")
    body, parameters, arguments = ["float *own = &logits[FIRST_LOGIT[i]];"], "", ""
    if correction:
        lead = np.asarray(correction.usual_lead(head))[np.cumsum(counts) - counts]
        constants.add("HEAD_START", "What is added to the logit of the controller's option.", lead)
        body += ["if (controller >= FIRST_VALUE[i] && controller <= FIRST_VALUE[i] + (OPTIONS[i] - 1)) {"]
        body += [f"    own[controller - FIRST_VALUE[i]] += unusual ? {literal(DECISIVE)} : HEAD_START[i];", "}"]
        parameters = ", int controller, int unusual"
    if policy.masked:
        body += ["const int best = best_legal_option(own, &mask[FIRST_LOGIT[i]], OPTIONS[i]);"]
        body += ["if (best >= 0) {", "    return FIRST_VALUE[i] + best;", "}", f"*status |= {names.upper}_EMPTY_MASK;"]
        parameters += ", const unsigned char *mask, unsigned *status"
        arguments = f", observation->{names.inputs[MASK].name}, status"
    body += ["return FIRST_VALUE[i] + best_option(own, OPTIONS[i]);"]
    signature = f"static int choice(float *logits, int i{parameters})"
    functions = [function("The action's i-th choice, which is its most likely option.", signature, body)]
    body, start = [], 0
    for leaf in head.leaves:
        given = f", observation->{names.controller[leaf.name].name}[i], unusual" if correction else ""
        value = f"choice(logits, {plus(start)}{given}{arguments})"
        body.append(loop(leaf.size, f"action->{names.outputs[leaf.name].name}[i] = {value};"))
        start += leaf.size
    observation = f"const {names.prefix}_observation *observation, " * bool(correction or policy.masked)
    status = ", int unusual" * bool(correction) + ", unsigned *status" * policy.masked
    signature = f"static void set_choices({observation}float *logits, {names.prefix}_action *action{status})"
    return [*functions, function("Stage 3: from outputs to the action's choices.", signature, body)]
