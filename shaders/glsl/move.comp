#version 450
// Moves elements between views of any type and strides. An invocation takes one.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;

// COPY counts elements through each side's own sizes. TILE repeats x, and PAD shifts it.
// GATHER_OR_ZEROS gives zeros for an id of -1.
const uint COPY = 0, TILE = 1, PAD = 2, GATHER = 3, SCATTER = 4, GATHER_OR_ZEROS = 5;
layout(constant_id = 1) const uint MODE = COPY;
layout(constant_id = 2) const uint X_TYPE = TYPE_F32;
layout(constant_id = 3) const uint Y_TYPE = TYPE_F32;

// A scatter also writes its rows to a dense copy for the host. Its Y may be only the first rows of the
// output, and the host has checked its ids.
const uint X = 0, Y = 1, IDS = 2, FLAGS = 3, DENSE_COPY = 4;

// Strides and starts are in elements.
layout(push_constant) uniform Job {
    uvec4 x_sizes, x_strides, y_sizes, y_strides;
    // For PAD the first is the zeros before x. Otherwise the ids are tiled, and axis 0 has one.
    uvec4 id_sizes, id_strides;
    uint x_start, y_start, id_start, count;
} job;

uint id_at(uvec4 position) {
    return WORDS(IDS)[job.id_start + offset_of(position % job.id_sizes, job.id_strides)];
}

uint checked_id(uvec4 position, uint limit) {
    uint id = id_at(position);
    if (MODE == GATHER_OR_ZEROS && int(id) == -1) return id;
    if (id >= limit) atomicOr(WORDS(FLAGS)[0], FLAG_INDEX);
    return min(id, limit - 1);
}

void main() {
    uint number = workgroup_number() * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (number >= job.count) return;
    uvec4 to = position_of(number, MODE == SCATTER ? job.x_sizes : job.y_sizes), from = to;
    if (MODE == COPY) from = position_of(number, job.x_sizes);
    if (MODE == TILE) from = to % job.x_sizes;
    if (MODE == PAD) from = to - job.id_sizes;
    if (MODE == GATHER || MODE == GATHER_OR_ZEROS) from.y = checked_id(to, job.x_sizes.y);
    if (MODE == SCATTER) to.y = id_at(from);

    uint bits = 0;
    if (MODE == PAD ? all(lessThan(from, job.x_sizes)) : MODE != GATHER_OR_ZEROS || int(from.y) != -1) {
        bits = load_bits(X, X_TYPE, job.x_start + offset_of(from, job.x_strides));
    }
    if (X_TYPE != Y_TYPE) bits = to_bits(Y_TYPE, from_bits(X_TYPE, bits));
    if (to.y < job.y_sizes.y) store_bits(Y, Y_TYPE, job.y_start + offset_of(to, job.y_strides), bits);
    if (MODE == SCATTER) store_bits(DENSE_COPY, Y_TYPE, number, bits);
}
