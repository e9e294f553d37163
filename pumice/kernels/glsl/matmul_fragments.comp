#version 460
// Matmul for wide batches on matrix cores. Each subgroup decodes its own rows in registers, and the workgroup
// shares the inputs through shared memory. While one stage of K is multiplied, the next is being loaded.
#include "common.glsl"
#include "fragments.glsl"
#include "weights.glsl"
#include "half_weights.glsl"
#include "epilogue.glsl"
#include "inputs.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 256;
layout(constant_id = 2) const uint TILE_COLUMNS = 64;
layout(constant_id = 3) const uint AHEAD = 1;  // steps in a stage
layout(constant_id = 4) const uint SUBGROUP_ROWS = 64;

const uint ROW_SUBGROUPS = TILE_ROWS / SUBGROUP_ROWS;
const uint TILES = SUBGROUP_ROWS / 16;
const uint OCTETS = TILE_COLUMNS / 8 / (WORKGROUP / 32 / ROW_SUBGROUPS);  // of columns, in each subgroup
const uint STAGE_CHUNKS = TILE_COLUMNS * 8 * AHEAD;
const uint THREAD_CHUNKS = CEIL_DIV(STAGE_CHUNKS, WORKGROUP);

shared uvec4 staged[2 * STAGE_CHUNKS];  // [stage % 2][octet][step][side][lane]

Cell cells[AHEAD * TILES], next_cells[AHEAD * TILES];
uvec4 next_inputs[THREAD_CHUNKS];
uint first_chunks[THREAD_CHUNKS];  // where this thread's inputs lie in the first stage
vec4 sums[TILES * OCTETS];

uint first_tile() { return (gl_WorkGroupID.y * ROW_SUBGROUPS + THREAD / 32 % ROW_SUBGROUPS) * TILES; }
uint first_octet() { return THREAD / 32 / ROW_SUBGROUPS * OCTETS; }
uint own_tile(uint tile) { return expert_tile(inner_row((first_tile() + tile) * 16) / 16); }
bool stages_chunk(uint i) { return STAGE_CHUNKS % WORKGROUP == 0 || i * WORKGROUP + THREAD < STAGE_CHUNKS; }

void load_stage(uint first_step) {
    UNROLL(step, AHEAD) UNROLL(tile, TILES) {
        next_cells[step * TILES + tile] = load_cell(weights, own_tile(tile), first_step + step, THREAD % 32);
    }
    UNROLL(i, THREAD_CHUNKS) if (stages_chunk(i)) next_inputs[i] = inputs.at[first_chunks[i] + first_step * 64];
}

void multiply_stage(uint stage_at) {
    const uint lane = THREAD % 32;
    UNROLL(step, AHEAD) UNROLL(side, 2) {
        uvec4 columns_of[OCTETS];
        UNROLL(octet, OCTETS) {
            columns_of[octet] = staged[stage_at + (((first_octet() + octet) * AHEAD + step) * 2 + side) * 32 + lane];
        }
        UNROLL(which, 2) UNROLL(tile, TILES) {
            const Cell cell = cells[step * TILES + tile];
            const HalfScaling scaling = half_scaling(cell, lane);
            const uvec2 upper = half_weights(cell, scaling, 0, side * 2 + which);
            const uvec2 lower = half_weights(cell, scaling, 1, side * 2 + which);
            UNROLL(octet, OCTETS) {
                const uint at = tile * OCTETS + octet;
                sums[at] = multiply_add(upper, lower, half_of(columns_of[octet], which), sums[at]);
            }
        }
    }
}

vec2 pair_of(uint tile, uint own) {
    return vec2(sums[tile * OCTETS + own / 2][own % 2], sums[tile * OCTETS + own / 2][own % 2 + 2]);
}

uint own_row(uint tile) { return (first_tile() + tile) * 16 + THREAD % 32 / 4 * 2; }

// A lane has two columns of each octet.
uint own_column(uint own) {
    return gl_WorkGroupID.x * TILE_COLUMNS + (first_octet() + own / 2) * 8 + THREAD % 4 * 2 + own % 2;
}

const uint OUTPUT_TILES = TILES / TILES_PER_OUTPUT;
const uint BATCH_COLUMNS = 16 / TILES;

// Results past an edge are the same bits as those at it. Storing them there again needs no branch, and without
// branches the pairs' long chains of instructions overlap.
void emit(uint row, uint column, vec2 pair, vec2 up, Extras extras) {
    if (BUCKETED || EPILOGUE == RESIDUAL) emit_pair(row, column, pair, up, extras);
    else emit_inner_pair(inner_row(row), inner_column(column), pair, up, extras);
}

void emit_sums() {
    vec2 gains[TILES];
    UNROLL(tile, TILES)
        gains[tile] = load_gains(weights, own_tile(tile), THREAD % 32) * (half_weight_unit() * HALF_HEADROOM);
    UNROLL(batch, CEIL_DIV(2 * OCTETS, BATCH_COLUMNS)) {
        Extras extras[BATCH_COLUMNS * OUTPUT_TILES];
        UNROLL(i, BATCH_COLUMNS * OUTPUT_TILES) {
            extras[i] = extras_to_emit(own_row(i % OUTPUT_TILES * TILES_PER_OUTPUT),
                                       own_column(batch * BATCH_COLUMNS + i / OUTPUT_TILES));
        }
        UNROLL(i, BATCH_COLUMNS * OUTPUT_TILES) {
            const uint own = batch * BATCH_COLUMNS + i / OUTPUT_TILES;
            const uint tile = i % OUTPUT_TILES * TILES_PER_OUTPUT, up_tile = tile + TILES_PER_OUTPUT - 1;
            if (own < 2 * OCTETS) {
                emit(own_row(tile), own_column(own), pair_of(tile, own) * gains[tile],
                     pair_of(up_tile, own) * gains[up_tile], extras[i]);
            }
        }
    }
}

void main() {
    if (!find_expert(gl_WorkGroupID.x * TILE_COLUMNS)) return;
    UNROLL(i, THREAD_CHUNKS) {
        const uint chunk = min(i * WORKGROUP + THREAD, STAGE_CHUNKS - 1);
        const uint wanted = gl_WorkGroupID.x * TILE_COLUMNS + chunk / (64 * AHEAD) * 8 + chunk / 4 % 8;
        const uint column = source_column(first_column + inner_column(wanted));
        first_chunks[i] = half_input_index(column, 0) + chunk % (64 * AHEAD) / 32 * 32 + chunk % 4;
    }
    const uvec2 steps = split_steps(STEPS, AHEAD);
    UNROLL(i, TILES * OCTETS) sums[i] = vec4(0);
    load_stage(min(steps.x, STEPS - AHEAD));
    if (!TINY_FLOATS) begin_weights(weights);
    uint stage_at = 0;
    [[dont_unroll]] for (uint step = steps.x; step < steps.y; step += AHEAD) {
        UNROLL(i, THREAD_CHUNKS) if (stages_chunk(i)) staged[stage_at + i * WORKGROUP + THREAD] = next_inputs[i];
        UNROLL(i, AHEAD * TILES) cells[i] = next_cells[i];
        load_stage(min(step + AHEAD, steps.y - AHEAD));
        barrier();
        multiply_stage(stage_at);
        stage_at = STAGE_CHUNKS - stage_at;
    }

    emit_sums();
}
