#version 460
// Transposes through shared memory, so that reads and writes both run along contiguous elements.
// The host orders the axes: the target is contiguous along axis 0, and the source along axis 1.
#include "copy.glsl"

// A tile is TILE rows of the source by TILE words, so that 16-bit elements keep as many bytes in flight as 32-bit ones.
layout(constant_id = 2) const uint TILE = 64;
const uint PITCH = TILE + 1;  // odd, so that a column spreads over the banks
const uint PER_WORD = 4 / ELEMENT_BYTES;
const uint ROW_ELEMENTS = TILE * PER_WORD;
const uint LOADS = CEIL_DIV(TILE * TILE / 4, WORKGROUP);
const uint STORES = CEIL_DIV(TILE * TILE / PER_VECTOR, WORKGROUP);

layout(push_constant) uniform Arguments {
    Chunks source;
    Chunks target;
    uint extent0, extent1, extent2, extent3;
    uint source_stride0, source_stride1, source_stride2, source_stride3;
    uint target_stride0, target_stride1, target_stride2, target_stride3;
    uint aligned;  // every row of a tile starts and ends on a 16-byte boundary
};

shared uint tile[TILE * PITCH];  // [position on axis 0][word along axis 1]

// The line, and the first element within it, of the vector that this thread moves in a round.
uvec2 vector_place(uint round, uint line_elements) {
    uint index = round * WORKGROUP + THREAD, line_vectors = line_elements / PER_VECTOR;
    return uvec2(index / line_vectors, index % line_vectors * PER_VECTOR);
}

uint element_of(uint word, uint part) { return PER_WORD == 1 ? word : word >> part * 16 & 0xffff; }

void move_vectors(uint from, uint to, uvec2 size) {
    // All loads are issued before the first is used: the kernel is bound by how many bytes are in flight.
    uvec4 held[LOADS];
    UNROLL(round, LOADS) {
        uvec2 at = vector_place(round, ROW_ELEMENTS);
        if (all(lessThan(at, size))) held[round] = source.at[(from + at.x * source_stride0 + at.y) / PER_VECTOR];
    }
    UNROLL(round, LOADS) {
        uvec2 at = vector_place(round, ROW_ELEMENTS);
        if (all(lessThan(at, size))) UNROLL(i, 4) tile[at.x * PITCH + at.y / PER_WORD + i] = held[round][i];
    }
    barrier();
    // A column of words holds one row of the target, or two.
    UNROLL(round, STORES) {
        uvec2 at = vector_place(round, TILE);
        if (at.x * PER_WORD >= size.y || at.y >= size.x) continue;
        uint words[PER_VECTOR];
        UNROLL(i, PER_VECTOR) words[i] = tile[(at.y + i) * PITCH + at.x];
        UNROLL(part, PER_WORD) {
            uvec4 vector = uvec4(0);
            UNROLL(i, PER_VECTOR) vector[i / PER_WORD] |= element_of(words[i], part) << i % PER_WORD * 16;
            target.at[(to + (at.x * PER_WORD + part) * target_stride1 + at.y) / PER_VECTOR] = vector;
        }
    }
}

void move_elements(uint from, uint to, uvec2 size) {
    for (uint index = THREAD; index < size.x * TILE; index += WORKGROUP) {
        uint row = index / TILE, word = 0;
        UNROLL(part, PER_WORD) {
            uint column = min(index % TILE * PER_WORD + part, size.y - 1);
            word |= load_element(source, from + row * source_stride0 + column) << part * 16;
        }
        tile[row * PITCH + index % TILE] = word;
    }
    barrier();
    for (uint index = THREAD; index < size.y * TILE; index += WORKGROUP) {
        uint row = index / TILE, column = index % TILE;
        if (column >= size.x) continue;
        uint word = tile[column * PITCH + row / PER_WORD];
        store_element(target, to + row * target_stride1 + column, element_of(word, row % PER_WORD));
    }
}

void main() {
    // Neighbouring workgroups continue each other's rows, first the source's and then the target's, so that those in
    // flight cover long runs of memory even where a stride is a power of two.
    uvec2 span = uvec2(TILE, ROW_ELEMENTS), tiles = CEIL_DIV(uvec2(extent0, extent1), span);
    uint strip = group_index() / tiles.y, plane = strip / tiles.x;
    uvec4 at = uvec4(uvec2(strip, group_index()) % tiles * span, plane % extent2, plane / extent2);
    if (at.w >= extent3) return;
    uint from = at.x * source_stride0 + at.y + at.z * source_stride2 + at.w * source_stride3;
    uint to = at.x + at.y * target_stride1 + at.z * target_stride2 + at.w * target_stride3;
    uvec2 size = min(uvec2(extent0, extent1) - at.xy, span);
    if (aligned != 0) move_vectors(from, to, size);
    else move_elements(from, to, size);
}
