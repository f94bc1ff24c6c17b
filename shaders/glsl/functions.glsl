// Functions of one number, in the order of `ork_graph::Function`.

const uint SILU = 0, GELU = 1, GELU_QUICK = 2, GELU_ERF = 3, SOFTPLUS = 4, STEP = 5, RELU = 6,
           SIGMOID = 7, TANH = 8, EXP = 9, LOG = 10, NEGATE = 11, SQUARE = 12, SQRT = 13;

vec4 sigmoid(vec4 x) {
    return 1 / (1 + exp(-x));
}

// Unlike `min` and `max`, it keeps a NaN.
vec4 bounded(vec4 x, float low, float high) {
    return mix(max(min(x, high), low), x, greaterThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000)));
}

// Some devices' `tanh` overflows, and one that is made of `exp` cancels near 0.
vec4 safe_tanh(vec4 x) {
    vec4 squares = x * x, near_zero = x * (1 + squares * (-1.0 / 3 + squares * (2.0 / 15)));
    return mix(2 * sigmoid(2 * x) - 1, near_zero, lessThan(abs(x), vec4(0.06)));
}

// The share of a normal distribution below x. A Chebyshev fit keeps the tail's relative error under 2e-7.
vec4 normal_share(vec4 x) {
    const float SERIES[10] = {0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                              -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223};
    vec4 t = 1 / (1 + abs(x) * 0.35355339), sum = vec4(0);
    UNROLLED(i, 10) sum = sum * t + SERIES[i];
    vec4 tail = 0.5 * t * exp(sum - 0.5 * x * x);
    return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

// A device may take a subnormal number for zero, so these two count one in units of 2^-149.
bvec4 is_subnormal(vec4 x) {
    return lessThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x800000));
}

vec4 in_units(vec4 x) {
    vec4 units = vec4(floatBitsToUint(x) & 0x7fffffu);
    return mix(units, -units, lessThan(floatBitsToInt(x), ivec4(0)));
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
    if (function == STEP) return vec4(lessThan(floatBitsToUint(x) - 1, uvec4(0x7f800000)));
    if (function == RELU) return bounded(x, 0, -MINUS_INFINITY);
    if (function == SIGMOID) return sigmoid(x);
    if (function == TANH) return safe_tanh(x);
    if (function == EXP) return exp(x);
    if (function == LOG) return mix(log(x), log(in_units(x)) - 103.27893, is_subnormal(x));
    if (function == NEGATE) return -x;
    if (function == SQUARE) return x * x;
    if (function == SQRT) return mix(sqrt(x), sqrt(in_units(x)) * 3.7433921e-23, is_subnormal(x));
    // A function that has no line above gives NaN.
    return uintBitsToFloat(uvec4(0x7fc00000u));
}
