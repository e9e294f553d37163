#version 460
// Copies between any two strided views, an element at a time.
#include "copy.glsl"

layout(constant_id = 2) const uint REPEAT = 4;

layout(push_constant) uniform Arguments {
    Chunks source;
    Chunks target;
    uint extent0, extent1, extent2, extent3;
    uint source_stride0, source_stride1, source_stride2, source_stride3;
    uint target_stride0, target_stride1, target_stride2, target_stride3;
};

void main() {
    uint first = group_index() * WORKGROUP * REPEAT + THREAD;
    UNROLL(i, REPEAT) {
        uint element = first + i * WORKGROUP, row = element / extent0, plane = row / extent1;
        uvec4 at = uvec4(element % extent0, row % extent1, plane % extent2, plane / extent2);
        if (at.w >= extent3) continue;
        uvec4 from = at * uvec4(source_stride0, source_stride1, source_stride2, source_stride3);
        uvec4 to = at * uvec4(target_stride0, target_stride1, target_stride2, target_stride3);
        store_element(target, to.x + to.y + to.z + to.w, load_element(source, from.x + from.y + from.z + from.w));
    }
}
