#version 460
// A matmul's epilogue on its own, after adding up the splits' shares in `inputs`. One thread per pair of results.
#include "common.glsl"
#include "epilogue.glsl"

layout(constant_id = 1) const bool STACKED = false;  // all gate rows, then all up rows, since their formats differ

vec2 total(uint row, uint column) {
    if (STACKED) row = row / 16 % 2 * (rows / 2) + output_row(row);
    vec2 sum = vec2(0);
    for (uint split = 0; split < splits; split++) {
        sum += ReadPairs(inputs).at[(split * split_stride + column * rows + row) / 2];
    }
    return sum;
}

void main() {
    const uint pair = gl_WorkGroupID.x * WORKGROUP + THREAD, column = gl_WorkGroupID.y;
    const uint row = pair / 8 * 16 * TILES_PER_OUTPUT + pair % 8 * 2;
    vec2 result = vec2(0);
    if (row < rows) {
        const Extras extras = load_extras(row, column);
        result =
            finish_pair(row, column, total(row, column), EPILOGUE == GATED ? total(row + 16, column) : vec2(0), extras);
    }
    if (EPILOGUE == GATED) store_pairs_together(row < rows, outputs, output_width, column, output_row(row), result);
}
