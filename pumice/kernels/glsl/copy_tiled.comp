#version 460
// Transposes through shared memory, so that reads and writes both run along contiguous elements.
// The host orders the axes: the target is contiguous along axis 0, and the source along axis 1.
#include "copy.glsl"

layout(constant_id = 2) const uint TILE = 64;
const uint PITCH = TILE + 1;  // odd, so that a column spreads over the banks
const uint ROW_VECTORS = TILE / PER_VECTOR;
const uint ROUNDS = CEIL_DIV(TILE * ROW_VECTORS, WORKGROUP);

layout(push_constant) uniform Arguments {
    Chunks source;
    Chunks target;
    uint extent0, extent1, extent2, extent3;
    uint source_stride0, source_stride1, source_stride2, source_stride3;
    uint target_stride0, target_stride1, target_stride2, target_stride3;
    uint aligned;  // every row of a tile starts and ends on a 16-byte boundary
};

shared uint tile[TILE * PITCH];  // [position on axis 0][position on axis 1]

// The row, and the first element within it, of the vector that this thread moves in a round.
uvec2 vector_place(uint round) {
    uint index = round * WORKGROUP + THREAD;
    return uvec2(index / ROW_VECTORS, index % ROW_VECTORS * PER_VECTOR);
}

void move_vectors(uint from, uint to, uvec2 size) {
    // All loads are issued before the first is used: the kernel is bound by how many bytes are in flight.
    uvec4 held[ROUNDS];
    UNROLL(round, ROUNDS) {
        uvec2 at = vector_place(round);
        if (all(lessThan(at, size))) held[round] = source.at[(from + at.x * source_stride0 + at.y) / PER_VECTOR];
    }
    UNROLL(round, ROUNDS) {
        uvec2 at = vector_place(round);
        if (!all(lessThan(at, size))) continue;
        UNROLL(i, PER_VECTOR) {
            uint word = held[round][i * ELEMENT_BYTES / 4];
            tile[at.x * PITCH + at.y + i] = ELEMENT_BYTES == 4 ? word : word >> i % 2 * 16 & 0xffff;
        }
    }
    barrier();
    UNROLL(round, ROUNDS) {
        uvec2 at = vector_place(round);
        if (!all(lessThan(at, size.yx))) continue;
        uvec4 vector = uvec4(0);
        UNROLL(i, PER_VECTOR) {
            vector[i * ELEMENT_BYTES / 4] |= tile[(at.y + i) * PITCH + at.x] << i * ELEMENT_BYTES % 4 * 8;
        }
        target.at[(to + at.x * target_stride1 + at.y) / PER_VECTOR] = vector;
    }
}

void move_elements(uint from, uint to, uvec2 size) {
    for (uint index = THREAD; index < size.x * TILE; index += WORKGROUP) {
        uint row = index / TILE, column = index % TILE;
        if (column < size.y) tile[row * PITCH + column] = load_element(source, from + row * source_stride0 + column);
    }
    barrier();
    for (uint index = THREAD; index < size.y * TILE; index += WORKGROUP) {
        uint row = index / TILE, column = index % TILE;
        if (column < size.x) store_element(target, to + row * target_stride1 + column, tile[column * PITCH + row]);
    }
}

void main() {
    // Neighbouring workgroups continue each other's rows, first the source's and then the target's, so that those in
    // flight cover long runs of memory even where a stride is a power of two.
    uvec2 tiles = CEIL_DIV(uvec2(extent0, extent1), TILE);
    uint strip = group_index() / tiles.y, plane = strip / tiles.x;
    uvec4 at = uvec4(strip % tiles.x * TILE, group_index() % tiles.y * TILE, plane % extent2, plane / extent2);
    if (at.w >= extent3) return;
    uint from = at.x * source_stride0 + at.y + at.z * source_stride2 + at.w * source_stride3;
    uint to = at.x + at.y * target_stride1 + at.z * target_stride2 + at.w * target_stride3;
    uvec2 size = min(uvec2(extent0, extent1) - at.xy, TILE);
    if (aligned != 0) move_vectors(from, to, size);
    else move_elements(from, to, size);
}
