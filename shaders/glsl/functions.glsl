// Functions of one number, in the order of `ork_graph::Function`.

const uint SILU = 0, GELU = 1, GELU_QUICK = 2, GELU_ERF = 3, SOFTPLUS = 4, STEP = 5, RELU = 6,
           SIGMOID = 7, TANH = 8, EXP = 9, LOG = 10, NEGATE = 11, SQUARE = 12, SQRT = 13;

vec4 sigmoid(vec4 x) {
    return 1 / (1 + exp(-x));
}

// Unlike `min` and `max`, it keeps a NaN.
vec4 bounded(vec4 x, float low, float high) {
    x = mix(x, vec4(high), greaterThan(x, vec4(high)));
    return mix(x, vec4(low), lessThan(x, vec4(low)));
}

// Some devices' `tanh` overflows, and one that is made of `exp` cancels near 0.
vec4 safe_tanh(vec4 x) {
    vec4 squares = x * x, near_zero = x * (1 + squares * (-1.0 / 3 + squares * (2.0 / 15)));
    return mix(2 * sigmoid(2 * x) - 1, near_zero, lessThan(abs(x), vec4(0.06)));
}

// The share of a normal distribution below x, by formula 7.1.26 of Abramowitz and Stegun.
vec4 normal_share(vec4 x) {
    vec4 z = abs(x) * 0.70710678, t = 1 / (1 + 0.3275911 * z);
    vec4 series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    vec4 tail = 0.5 * series * exp(-z * z);
    return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

vec4 softplus(vec4 x) {
    vec4 small = exp(-abs(x)), near_zero = small * (1 + small * (-0.5 + small * (1.0 / 3 - small * 0.25)));
    return bounded(x, 0, -MINUS_INFINITY) + mix(log(1 + small), near_zero, lessThan(small, vec4(0.04)));
}

vec4 apply(uint function, vec4 x) {
    if (function == SILU) return x * sigmoid(x);
    if (function == GELU) return x * sigmoid(1.5957691 * x * (1 + 0.044715 * x * x));
    if (function == GELU_QUICK) return x * sigmoid(1.702 * x);
    if (function == GELU_ERF) return x * normal_share(x);
    if (function == SOFTPLUS) return softplus(x);
    if (function == STEP) return vec4(greaterThan(x, vec4(0)));
    if (function == RELU) return bounded(x, 0, -MINUS_INFINITY);
    if (function == SIGMOID) return sigmoid(x);
    if (function == TANH) return safe_tanh(x);
    if (function == EXP) return exp(x);
    if (function == LOG) return log(x);
    if (function == NEGATE) return -x;
    return function == SQUARE ? x * x : sqrt(x);
}
