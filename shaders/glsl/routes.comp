#version 450
// Sorts the rows of a product by their experts, into the tiles that `job.glsl` reads. It is one workgroup.

#include "loops.glsl"
#include "operands.glsl"

layout(local_size_x_id = 0) in;

const uint MOST_EXPERTS = 1024, UNUSED = 0xffffffffu;
const uint IDS = 0, TILES = 1, FLAGS = 2;

layout(push_constant) uniform Job {
    uvec4 id_sizes, id_strides;
    uint id_start, rows, experts, tile_rows, tiles;
} job;

// Each expert's rows, and its first tile.
shared uint counts[MOST_EXPERTS], starts[MOST_EXPERTS + 1];

uint expert_of(uint row) {
    uint id = WORDS(IDS)[job.id_start + offset_of(position_of(row, job.id_sizes), job.id_strides)];
    if (id >= job.experts) atomicOr(WORDS(FLAGS)[0], FLAG_INDEX);
    return min(id, job.experts - 1);
}

uint word_of(uint expert, uint place) {
    return (starts[expert] + place / job.tile_rows) * (job.tile_rows + 1) + 1 + place % job.tile_rows;
}

#define SHARED_OUT(index, first, end) LOOP(index, (first) + gl_LocalInvocationID.x, end)
#define NEXT_SHARE(index, end) NEXT(index, gl_WorkGroupSize.x, end)

void main() {
    SHARED_OUT(expert, 0, job.experts) { counts[expert] = 0; } NEXT_SHARE(expert, job.experts)
    barrier();
    SHARED_OUT(row, 0, job.rows) { atomicAdd(counts[expert_of(row)], 1); } NEXT_SHARE(row, job.rows)
    barrier();
    if (gl_LocalInvocationID.x == 0) {
        uint next = 0;
        for (uint expert = 0; expert < job.experts; expert++) {
            starts[expert] = next;
            next += (counts[expert] + job.tile_rows - 1) / job.tile_rows;
            counts[expert] = 0;
        }
        starts[job.experts] = next;
    }
    barrier();
    SHARED_OUT(row, 0, job.rows) {
        uint expert = expert_of(row), place = atomicAdd(counts[expert], 1);
        WORDS(TILES)[word_of(expert, place)] = row;
        if (place % job.tile_rows == 0) WORDS(TILES)[word_of(expert, place) - 1] = expert;
    } NEXT_SHARE(row, job.rows)
    memoryBarrierBuffer();
    barrier();
    // An expert's last tile is filled with its last row, which is then computed several times.
    SHARED_OUT(expert, 0, job.experts) {
        uint end = (starts[expert + 1] - starts[expert]) * job.tile_rows;
        LOOP(place, counts[expert], end) {
            WORDS(TILES)[word_of(expert, place)] = atomicOr(WORDS(TILES)[word_of(expert, counts[expert] - 1)], 0);
        } NEXT(place, 1, end)
    } NEXT_SHARE(expert, job.experts)
    SHARED_OUT(tile, starts[job.experts], job.tiles) {
        WORDS(TILES)[tile * (job.tile_rows + 1)] = UNUSED;
    } NEXT_SHARE(tile, job.tiles)
}
