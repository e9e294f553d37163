#version 460
// Matmul for wide batches without matrix cores. A thread keeps a block of sums in registers: the same pair of rows
// from each of a few tiles, for a few columns. One of the three products_*.glsl files supplies the arithmetic.
#include "common.glsl"
#if defined(INT_DOT)
#extension GL_EXT_integer_dot_product : require
const uint SLICES = 1;
#elif defined(FP16)
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
const uint SLICES = 2;
#else
const uint SLICES = 4;
#endif
#include "weights.glsl"
#include "epilogue.glsl"
#include "matmul_staging.glsl"

layout(constant_id = 3) const uint THREAD_ROWS = 8;
layout(constant_id = 4) const uint UNROLLED = 1;  // groups in a turn of the inner loop

const uint THREAD_TILES = THREAD_ROWS / 2;
const uint COLUMN_THREADS = WORKGROUP / (TILE_ROWS / THREAD_ROWS);
const uint THREAD_COLUMNS = TILE_COLUMNS / COLUMN_THREADS;
const uint LOADED_COLUMNS = CEIL_DIV(TILE_COLUMNS, WORKGROUP);
const uint GROUP_STRIDE = TILE_ROWS + 2;  // the padding sends a cell's four groups to different banks

shared uvec4 staged_weights[4 * GROUP_STRIDE];  // [group][tile][row of the pair][pair]
shared uvec4 staged_inputs[4 * TILE_COLUMNS];   // [group][column]

float sums[THREAD_ROWS * THREAD_COLUMNS];
uvec4 next_inputs[LOADED_COLUMNS * 4];

uint cell_lane() { return THREAD % 32; }

// Of four neighbouring threads, two share their rows and two their columns, which halves the reads of both.
uint own_pair() { return THREAD / 2 % 8; }
uint own_octet() { return THREAD / 16 * 2 + THREAD % 2; }
uint own_tile(uint tile) { return own_octet() / COLUMN_THREADS * THREAD_TILES + tile; }
uint own_column(uint column) { return column * COLUMN_THREADS + own_octet() % COLUMN_THREADS; }

// Indices into what is staged: of a row of the cell that this thread decodes, and of what it multiplies.
uint cell_row_index(uint tile, uint row) {
    return cell_lane() % 4 * GROUP_STRIDE + tile * 16 + row * 8 + cell_lane() / 4;
}
uint own_row_index(uint group, uint row) {
    return group * GROUP_STRIDE + own_tile(row / 2) * 16 + row % 2 * 8 + own_pair();
}
uint own_column_index(uint group, uint column) { return group * TILE_COLUMNS + own_column(column); }

#define EACH_GROUP(group, stride) \
    [[dont_unroll]] for (uint first = 0; first < 4; first += max(UNROLLED, stride)) \
    [[unroll]] for (uint turn = 0, group = first; turn < UNROLLED; turn += stride, group += stride)

#if defined(INT_DOT)
#include "products_int_dot.glsl"
#elif defined(FP16)
#include "products_fp16.glsl"
#else
#include "products_fp32.glsl"
#endif

void load_inputs(uint step, uint slice) {
    UNROLL(i, LOADED_COLUMNS)
        if (has_task(i, TILE_COLUMNS)) load_column(i, input_column(i * WORKGROUP + THREAD), step * 64, slice);
}

void stage_inputs(uint slice) {
    UNROLL(i, LOADED_COLUMNS) if (has_task(i, TILE_COLUMNS)) stage_column(i, i * WORKGROUP + THREAD);
}

vec2 pair_of(uint tile, uint column) {
    return vec2(sums[tile * 2 * THREAD_COLUMNS + column], sums[(tile * 2 + 1) * THREAD_COLUMNS + column]);
}

vec2 own_gains(uint tile) { return load_gains(weights, weight_tile(own_tile(tile)), own_pair() * 4) * sum_unit(); }

void main() {
    if (!find_expert(gl_WorkGroupID.x * TILE_COLUMNS)) return;
    UNROLL(i, THREAD_ROWS * THREAD_COLUMNS) sums[i] = 0;
    multiply_split(1);
    [[unroll]] for (uint tile = 0; tile < THREAD_TILES; tile += TILES_PER_OUTPUT) {
        const uint row = own_tile(tile) * 16 + own_pair() * 2, up_tile = tile + TILES_PER_OUTPUT - 1;
        const vec2 gains = own_gains(tile), up_gains = own_gains(up_tile);
        Extras extras[THREAD_COLUMNS];
        UNROLL(column, THREAD_COLUMNS) extras[column] = tile_extras(row, own_column(column));
        UNROLL(column, THREAD_COLUMNS) {
            emit_tile_pair(row, own_column(column), pair_of(tile, column) * gains, pair_of(up_tile, column) * up_gains,
                           extras[column]);
        }
    }
}
