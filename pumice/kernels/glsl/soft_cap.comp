#version 460
// Bends logits in place, so that they stay within a cap. One thread per four.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    Quads logits;
    uint quads;  // in a row
    float cap;
};

void main() {
    const uint quad = gl_WorkGroupID.x * WORKGROUP + THREAD, at = gl_WorkGroupID.y * quads + quad;
    if (quad >= quads) return;
    // Some drivers' tanh gives NaN for large values. The exponential passes a true NaN on.
    const vec4 values = logits.at[at], falling = exp(-2 * abs(values) / cap);
    logits.at[at] = sign(values) * cap * (1 - falling) / (1 + falling);
}
