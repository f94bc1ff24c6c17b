#version 450
// Copies plain memory with few workgroups. Each store is 16 bytes, since narrower ones waste a bus.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;

const uint FROM = 0, TO = 1, AT_ONCE = 4;

layout(push_constant) uniform Job {
    uint chunks;
} job;

void main() {
    uint invocations = gl_NumWorkGroups.x * gl_WorkGroupSize.x;
    LOOP(first, 0, job.chunks) {
        uvec4 chunks[AT_ONCE];
        uint own = first + gl_GlobalInvocationID.x;
        UNROLLED(i, AT_ONCE) chunks[i] = CHUNKS_OF(FROM)[min(own + i * invocations, job.chunks - 1)];
        UNROLLED(i, AT_ONCE) if (own + i * invocations < job.chunks) CHUNKS_OF(TO)[own + i * invocations] = chunks[i];
    } NEXT(first, AT_ONCE * invocations, job.chunks)
}
