#version 460
// Copies contiguous elements, 16 bytes at a time.
#include "copy.glsl"

layout(constant_id = 2) const uint REPEAT = 2;

layout(push_constant) uniform Arguments {
    Chunks source;
    Chunks target;
    uint count;
};

void main() {
    uint vectors = count / PER_VECTOR;
    uint first = group_index() * WORKGROUP * REPEAT + THREAD;
    uvec4 held[REPEAT];
    UNROLL(i, REPEAT) {
        if (first + i * WORKGROUP < vectors) held[i] = source.at[first + i * WORKGROUP];
    }
    UNROLL(i, REPEAT) {
        if (first + i * WORKGROUP < vectors) target.at[first + i * WORKGROUP] = held[i];
    }
    if (first == 0) {
        for (uint i = vectors * PER_VECTOR; i < count; i++) store_element(target, i, load_element(source, i));
    }
}
