// A sum or a maximum over LANES neighbouring invocations, of THREADS. Both are powers of two.
// Nothing depends on the subgroup size.

const uint FAN = LANES > 32 ? 16 : LANES;

shared float lane_values[THREADS], fan_values[THREADS / LANES * FAN];

float combine(float a, float b, bool is_maximum) {
    return is_maximum ? max(a, b) : a + b;
}

// Every invocation of the workgroup must call it, and each gets the result for its own lanes.
float reduce(float value, bool is_maximum) {
    uint lane = gl_LocalInvocationID.x % LANES, first = gl_LocalInvocationID.x / LANES * FAN;
    if (FAN < LANES) {
        lane_values[gl_LocalInvocationID.x] = value;
        barrier();
        if (lane < FAN) {
            UNROLLED(i, LANES / FAN - 1) {
                value = combine(value, lane_values[gl_LocalInvocationID.x + (i + 1) * FAN], is_maximum);
            }
        }
    } else {
        // The previous result may still be being read.
        barrier();
    }
    if (lane < FAN) fan_values[first + lane] = value;
    barrier();
    value = fan_values[first];
    UNROLLED(i, FAN - 1) value = combine(value, fan_values[first + i + 1], is_maximum);
    return value;
}
