"""The C functions that are the same for every policy. Each mirrors one in `maths/` or `networks/`."""

import re

# Each calls only those before it. The number is the bytes of its code on a Cortex-M4, roughly.
_ROUTINES = {
    "clip": (
        40,
        """/* A NaN passes through, so that the check of the network's result sees it. */
static float clip(float x, float low, float high)
{
    const float raised = x < low ? low : x;
    return raised > high ? high : raised;
}""",
    ),
    "clip_double": (
        80,
        """static double clip_double(double x, double low, double high)
{
    const double raised = x < low ? low : x;
    return raised > high ? high : raised;
}""",
    ),
    "saturate": (
        50,
        """/* A controller's number within its bounds, as the policy saw it in training. A bad one stays bad. */
static float saturate(float x, float low, float high)
{
    return isfinite(x) ? clip(x, low, high) : NAN;
}""",
    ),
    "narrow": (
        120,
        """/* A double as a float. One that is finite stays so, and one that is not becomes NaN. */
static float narrow(double x)
{
    return isfinite(x) ? (float)clip_double(x, -(double)LARGEST, (double)LARGEST) : NAN;
}""",
    ),
    "compress": (
        130,
        """/* z itself within the knee. An excess e beyond it counts as 4 KNEE (1 - (1 + e / KNEE)^(-1/4)). */
static float compress(float z)
{
    const float inside = clip(z, -KNEE, KNEE);
    const float excess = clip(fabsf(z - inside), 0.0f, LARGEST);
    const float counted = TAIL * 4.0f * KNEE * (1.0f - 1.0f / sqrtf(sqrtf(1.0f + excess / KNEE)));
    return z < 0.0f ? inside - counted : inside + counted;
}""",
    ),
    "all_finite": (
        50,
        """static int all_finite(const float *x, int size)
{
    for (int i = 0; i < size; i++) {
        if (!isfinite(x[i])) {
            return 0;
        }
    }
    return 1;
}""",
    ),
    "dense": (
        80,
        """/* y = weight x + bias, where weight has one row for each output. */
static void dense(const float *weight, const float *bias, const float *x, int inputs, float *y, int outputs)
{
    for (int row = 0; row < outputs; row++) {
        float sum = 0.0f;
        for (int i = 0; i < inputs; i++) {
            sum += weight[row * inputs + i] * x[i];
        }
        y[row] = sum + bias[row];
    }
}""",
    ),
    "rational_tanh": (
        130,
        """/* The approximation of tanh that the policy was trained with. It is within 2e-6 of the true value. */
static float rational_tanh(float value)
{
    const float x = clip(value, -7.0f, 7.0f);
    const float s = x * x;
    return x * (248550.39f + s * (30646.678f + s * (571.59856f + s)))
        / (248550.39f + s * (113495.51f + s * (5265.3413f + s * 35.95578f)));
}""",
    ),
    "sigmoid": (
        30,
        """static float sigmoid(float x)
{
    return 0.5f + 0.5f * rational_tanh(0.5f * x);
}""",
    ),
    "apply_tanh": (
        30,
        """static void apply_tanh(float *x, int size)
{
    for (int i = 0; i < size; i++) {
        x[i] = rational_tanh(x[i]);
    }
}""",
    ),
    "apply_relu": (
        50,
        """static void apply_relu(float *x, int size)
{
    for (int i = 0; i < size; i++) {
        x[i] = x[i] < 0.0f ? 0.0f : x[i];
    }
}""",
    ),
    "apply_silu": (
        90,
        """/* x / (1 + exp(-x)). The exponent is cut so that expf never sets errno. */
static void apply_silu(float *x, int size)
{
    for (int i = 0; i < size; i++) {
        x[i] = x[i] < -80.0f ? 0.0f : x[i] / (1.0f + expf(-clip(x[i], -80.0f, 80.0f)));
    }
}""",
    ),
    "apply_normalised_relu": (
        130,
        """/* ReLU of the layer over its root mean square. */
static void apply_normalised_relu(float *x, int size)
{
    float mean_square = 0.0f;
    for (int i = 0; i < size; i++) {
        mean_square += x[i] * x[i] / (float)size;
    }
    const float scale = 1.0f / sqrtf(mean_square + 1e-6f);
    for (int i = 0; i < size; i++) {
        x[i] = x[i] < 0.0f ? 0.0f : x[i] * scale;
    }
}""",
    ),
    "gru": (
        160,
        """/* A gated recurrent unit. x and h are the input's and the state's terms of the keep gate, the reset
 * gate and the candidate. */
static void gru(const float *x, const float *h, const float *state, float *next, int size)
{
    for (int i = 0; i < size; i++) {
        const float keep = sigmoid(x[i] + h[i]);
        const float reset = sigmoid(x[size + i] + h[size + i]);
        const float candidate = rational_tanh(x[2 * size + i] + reset * h[2 * size + i]);
        next[i] = keep * state[i] + (1.0f - keep) * candidate;
    }
}""",
    ),
    "lstm": (
        190,
        """/* Long short-term memory. x and h are the input's and the state's terms of the forget, input and
 * output gates and the candidate. The state is the output, and then the cell. */
static void lstm(const float *x, const float *h, const float *state, float *next, int size)
{
    for (int i = 0; i < size; i++) {
        const float forget = sigmoid(x[i] + h[i]);
        const float input = sigmoid(x[size + i] + h[size + i]);
        const float output = sigmoid(x[2 * size + i] + h[2 * size + i]);
        const float candidate = rational_tanh(x[3 * size + i] + h[3 * size + i]);
        next[size + i] = forget * state[size + i] + input * candidate;
        next[i] = output * rational_tanh(next[size + i]);
    }
}""",
    ),
    "softplus": (
        80,
        """/* log(1 + exp(x)). The exponent is cut so that expf never sets errno. */
static float softplus(float x)
{
    return (x > 0.0f ? x : 0.0f) + log1pf(expf(-clip(fabsf(x), 0.0f, 80.0f)));
}""",
    ),
    "beta_mean": (
        50,
        """/* The mean of the Beta distribution that two of the network's outputs stand for. */
static float beta_mean(float first, float second)
{
    const float alpha = 1.0f + softplus(first);
    const float beta = 1.0f + softplus(second);
    return alpha / (alpha + beta);
}""",
    ),
    "round_to_half": (
        50,
        """/* The nearest 16-bit float, which has 11 significant bits and no step finer than 2^-24. */
static float round_to_half(float x)
{
    int exponent;
    (void)frexpf(x, &exponent);
    const float step = ldexpf(1.0f, exponent < -13 ? -24 : exponent - 11);
    return rintf(x / step) * step;
}""",
    ),
    "best_option": (
        60,
        """/* The first of the options with the largest logit. */
static int best_option(const float *logits, int options)
{
    int best = 0;
    for (int i = 1; i < options; i++) {
        if (logits[i] > logits[best]) {
            best = i;
        }
    }
    return best;
}""",
    ),
    "best_legal_option": (
        70,
        """/* The first of the legal options with the largest logit, or -1 if none is legal. */
static int best_legal_option(const float *logits, const unsigned char *legal, int options)
{
    int best = -1;
    for (int i = 0; i < options; i++) {
        if (legal[i] && (best < 0 || logits[i] > logits[best])) {
            best = i;
        }
    }
    return best;
}""",
    ),
}


def routines_for(code: str) -> tuple[list[str], int]:
    """The routines that `code` needs and no others, which would be a warning, and the bytes of their code."""
    needed: list[str] = []
    total = 0
    # A user's key in a comment is not a call.
    code = re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)
    for name, (size, text) in reversed(_ROUTINES.items()):
        if re.search(rf"\b{name}\(", code):
            needed.insert(0, text)
            code, total = code + text, total + size
    return needed, total
