#version 450
// Flags a product of which a row may have been spoiled by rounding. A workgroup takes one row.
//
// The estimate is the one that the host makes of products that come back to it: see docs/precision.md.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x = 64) in;

const uint THREADS = 64, LANES = THREADS;
#include "reduce.glsl"

// X is as `scale_to_f16` left it. DEMANDS has, for each group of it, the energy that the row of Y
// needs for each unit of that group's. After those comes the factor that brings Y to their units.
const uint X = 0, Y = 1, DEMANDS = 2, FLAGS = 3;

layout(push_constant) uniform Job {
    uint rows, groups, x_pitch, outputs_per_input, y_start, y_pitch, columns;
} job;

float energy_up_to(uint end, uint row, float factor) {
    float energy = 0;
    LOOP(column, gl_LocalInvocationID.x, end) {
        float y = uintBitsToFloat(WORDS(Y)[job.y_start + row * job.y_pitch + column]) * factor;
        energy += y * y;
    } NEXT(column, THREADS, end)
    return reduce(energy, false);
}

void main() {
    uint row = workgroup_number();
    if (row >= job.rows) return;
    uint start = row / job.outputs_per_input * job.x_pitch;
    float factor = 16384 / uintBitsToFloat(WORDS(X)[4 * (start + job.x_pitch) - 1]), needed = 0;
    factor *= uintBitsToFloat(WORDS(DEMANDS)[job.groups]);
    LOOP(group, gl_LocalInvocationID.x, job.groups) {
        float energy = 0;
        UNROLLED(chunk, 4) {
            uvec4 halves = CHUNKS_OF(X)[start + 4 * group + chunk];
            UNROLLED(i, 4) energy += dot(unpackHalf2x16(halves[i]), unpackHalf2x16(halves[i]));
        }
        needed += energy * uintBitsToFloat(WORDS(DEMANDS)[group]);
    } NEXT(group, THREADS, job.groups)
    needed = reduce(needed, false);
    // A few results nearly always outweigh the error. A row that is not finite has no precision to keep.
    if (!is_finite(needed) || energy_up_to(min(job.columns, THREADS), row, factor) >= needed) return;
    if (!(energy_up_to(job.columns, row, factor) >= needed)) atomicOr(WORDS(FLAGS)[0], FLAG_IMPRECISE);
}
