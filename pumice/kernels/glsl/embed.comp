#version 460
// Starts the residual stream from the tokens' rows of the embedding matrix. One thread per 16 columns.
#include "common.glsl"
#include "weights.glsl"

layout(push_constant) uniform Arguments {
    ReadChunks weights;
    ReadWords tokens;        // an id, or ~slot for the token which that slot sampled last
    ReadWords last_sampled;
    Quads residual;
    uint rows, first_row;  // of this segment of the matrix
    float scale;
};

void main() {
    begin_weights(weights);
    const uint group = gl_WorkGroupID.x * WORKGROUP + THREAD, column = gl_WorkGroupID.y, entry = tokens.at[column];
    const uint row = (int(entry) < 0 ? last_sampled.at[~entry] : entry) - first_row;
    if (row >= rows || group >= STEPS * 4) return;
    const uint lane = row % 16 / 2 * 4 + group % 4;
    const Cell cell = load_cell(weights, row / 16, group / 4, lane);
    const vec2 gains = load_gains(weights, row / 16, lane) * scale;
    UNROLL(quad, 4) {
        residual.at[(column * STEPS * 4 + group) * 4 + quad] =
            row % 2 == 0 ? float_weights(cell, lane, 0, quad) * gains.x : float_weights(cell, lane, 1, quad) * gains.y;
    }
}
