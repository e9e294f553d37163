#version 460
// Matmul on matrix cores through shared memory, for any matrix shape. Each team takes a block of the tile.
#include "common.glsl"
#include "matrices.glsl"
#include "weights.glsl"
#include "half_weights.glsl"
#include "epilogue.glsl"
const uint SLICES = 2;
#include "matmul_staging.glsl"

layout(constant_id = 3) const uint BUFFERS = 2;
layout(constant_id = 4) const uint TEAM_ROWS = 64;

const uint ROW_TEAMS = TILE_ROWS / TEAM_ROWS;
const uint TEAM_COLUMNS = TILE_COLUMNS / (TEAMS / ROW_TEAMS);
const uint DOWN = TEAM_ROWS / MATRIX_M, ACROSS = TEAM_COLUMNS / MATRIX_N;  // matrices in a team's block
const uint INPUT_CHUNKS = TILE_COLUMNS * 4;
const uint THREAD_CHUNKS = CEIL_DIV(INPUT_CHUNKS, WORKGROUP);

// A line is a row's or a column's four chunks, and one of padding: any eight lines then start in different banks.
// Writes avoid conflicts because eight neighbouring threads fill lines that are four apart.
const uint LINE = 5;
const uint BUFFER_CHUNKS = (TILE_ROWS + TILE_COLUMNS) * LINE;
// The sums leave through the same memory, a piece at a time. A piece has whole gate and up tiles.
const uint PIECE_ROWS = MATRIX_M > 32 ? MATRIX_M : TEAM_ROWS % 32 == 0 ? 32 : 16;
const uint PIECE_LINE = PIECE_ROWS / 4 + 1;
const uint PIECE_CHUNKS = MATRIX_N * PIECE_LINE;

shared uvec4 staged[BUFFERS * BUFFER_CHUNKS > TEAMS * PIECE_CHUNKS ? BUFFERS * BUFFER_CHUNKS : TEAMS * PIECE_CHUNKS];

Sums sums[DOWN * ACROSS];
uvec4 next_inputs[THREAD_CHUNKS];

uint team_row() { return TEAM % ROW_TEAMS * TEAM_ROWS; }
uint team_column() { return TEAM / ROW_TEAMS * TEAM_COLUMNS; }
uint row_line(uint slice, uint row) { return slice % BUFFERS * BUFFER_CHUNKS + row * LINE; }
uint column_line(uint slice, uint column) { return row_line(slice, TILE_ROWS + column); }

uint cell_lane() { return THREAD & 19 | (THREAD & 4) << 1 | (THREAD & 8) >> 1; }
uint staged_column(uint round) { return (round * WORKGROUP + THREAD) / 32 * 8 + (THREAD & 4) + THREAD / 8 % 4; }

void load_inputs(uint step, uint slice) {
    UNROLL(i, THREAD_CHUNKS) if (has_task(i, INPUT_CHUNKS)) {
        next_inputs[i] =
            inputs.at[half_input_index(input_column(staged_column(i)), 0) + step * 64 + slice * 32 + THREAD % 4];
    }
}

void stage_inputs(uint slice) {
    UNROLL(i, THREAD_CHUNKS)
        if (has_task(i, INPUT_CHUNKS)) staged[column_line(slice, staged_column(i)) + THREAD % 4] = next_inputs[i];
}

void stage_cell(Cell cell, uint tile, uint slice) {
    UNROLL(row, 2)
        staged[row_line(slice, tile * 16 + cell_lane() / 4 * 2 + row) + THREAD % 4] =
            half_chunk(cell, cell_lane(), row, slice);
}

void multiply_slice(uint slice) {
    EACH_MATRIX(part, 32 / MATRIX_K) {
        Left left[DOWN];
        EACH_MATRIX(i, DOWN)
            coopMatLoad(left[i], staged, row_line(slice, team_row() + i * MATRIX_M) + part * MATRIX_K / 8, LINE,
                        BY_ROW);
        EACH_MATRIX(j, ACROSS) {
            Right right;
            coopMatLoad(right, staged, column_line(slice, team_column() + j * MATRIX_N) + part * MATRIX_K / 8, LINE,
                        BY_COLUMN);
            EACH_MATRIX(i, DOWN) sums[i * ACROSS + j] = coopMatMulAdd(left[i], right, sums[i * ACROSS + j]);
        }
    }
}

vec2 piece_pair(uint row, uint column) {
    const vec4 quad = uintBitsToFloat(staged[TEAM * PIECE_CHUNKS + column * PIECE_LINE + row / 4]);
    return row % 4 == 0 ? quad.xy : quad.zw;
}

vec2 row_gains(uint row) {
    return load_gains(weights, weight_tile(row / 16), row % 16 * 2) * (half_weight_unit() * HALF_HEADROOM);
}

// A thread takes one pair of rows at a time, in a few columns.
void emit_piece(uint piece_row, uint piece_column) {
    const uint pairs = PIECE_ROWS / 2 / TILES_PER_OUTPUT,
               batch = CEIL_DIV(pairs * MATRIX_N, TEAM_SIZE) % 4 == 0 ? 4 : 1;
    [[dont_unroll]] for (uint task = TEAM_LANE; task < pairs * MATRIX_N / batch; task += TEAM_SIZE) {
        const uint row = task % pairs / 8 * 16 * TILES_PER_OUTPUT + task % 8 * 2, column = task / pairs * batch;
        const uint up_row = row + 16 * (TILES_PER_OUTPUT - 1);
        const vec2 gains = row_gains(piece_row + row), up_gains = row_gains(piece_row + up_row);
        Extras extras[batch];
        UNROLL(i, batch) extras[i] = tile_extras(piece_row + row, piece_column + column + i);
        UNROLL(i, batch) {
            const vec2 pair = piece_pair(row, column + i) * gains, up = piece_pair(up_row, column + i) * up_gains;
            emit_tile_pair(piece_row + row, piece_column + column + i, pair, up, extras[i]);
        }
    }
}

void main() {
    if (!find_expert(gl_WorkGroupID.x * TILE_COLUMNS)) return;
    UNROLL(i, DOWN * ACROSS) sums[i] = Sums(0);
    multiply_split(BUFFERS);
    barrier();
    const uint pieces_down = TEAM_ROWS / PIECE_ROWS, matrices = PIECE_ROWS / MATRIX_M;  // in a piece
    [[dont_unroll]] for (uint piece = 0; piece < pieces_down * ACROSS; piece++) {
        // Sums stay in registers only while every index into them is a constant.
        EACH_MATRIX(j, ACROSS) EACH_MATRIX(i, DOWN) if (j * pieces_down + i / matrices == piece) {
                    coopMatStore(sums[i * ACROSS + j], staged, TEAM * PIECE_CHUNKS + i % matrices * MATRIX_M / 4,
                                 PIECE_LINE, BY_COLUMN);
        }
        team_barrier();
        emit_piece(team_row() + piece % pieces_down * PIECE_ROWS, team_column() + piece / pieces_down * MATRIX_N);
        team_barrier();
    }
}
