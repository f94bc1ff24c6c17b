#version 450
// A chain of row operators. A workgroup takes some rows, or part of a long one if no operator needs it whole.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint THREADS = 1;

layout(push_constant) uniform Job {
    uint rows;
    uint parameters[31];
} job;

#define FIRST_CONSTANT 2
#define PARAMETER(index) job.parameters[index]
#include "chain.glsl"

void main() {
    uint own_row = workgroup_number() * (THREADS / LANES) + gl_LocalInvocationID.x / LANES;
    row = min(own_row, job.rows - 1);
    first_quad = gl_WorkGroupID.z * LANES * ITEMS;
    may_store = own_row < job.rows;
    run_chain();
}
