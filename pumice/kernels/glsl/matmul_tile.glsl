// The block of results that a workgroup of a wide matmul owns.
#include "inputs.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 128;
layout(constant_id = 2) const uint TILE_COLUMNS = 64;

// From places in the workgroup's tile to places in the matrices. Loads past an edge repeat the last tile or column.
uint weight_tile(uint tile) { return expert_tile(min(gl_WorkGroupID.y * (TILE_ROWS / 16) + tile, rows / 16 - 1)); }
uint input_column(uint column) {
    return source_column(first_column + min(gl_WorkGroupID.x * TILE_COLUMNS + column, columns - 1));
}

Extras tile_extras(uint row, uint column) {
    return extras_to_emit(gl_WorkGroupID.y * TILE_ROWS + row, gl_WorkGroupID.x * TILE_COLUMNS + column);
}

void emit_tile_pair(uint row, uint column, vec2 sums, vec2 up, Extras extras) {
    emit_pair(gl_WorkGroupID.y * TILE_ROWS + row, gl_WorkGroupID.x * TILE_COLUMNS + column, sums, up, extras);
}
