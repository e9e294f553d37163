// The arguments of every matmul, and what becomes of its sums. Kernels hand over two adjacent rows of a column.
#include "activations.glsl"
#include "kv_cache.glsl"

const uint STORE = 0;      // fp32 results, or one split's share of them
const uint RESIDUAL = 1;   // added to the residual stream
const uint GATED = 2;      // tiles alternate gate and up; activation(gate) * up is the next matmul's input
const uint ROPE = 3;       // rows are queries, keys and values: rotate the first two and cache the last two
const uint PROJECTED = 4;  // fp32 results in `residual`, which are also the next matmul's input
const uint HALVES = 5;     // fp16 results, as attention reads its queries

const uint SILU = 0, GELU = 1, CLAMPED = 2;

layout(constant_id = 50) const uint EPILOGUE = STORE;
layout(constant_id = 51) const uint ACTIVATION = SILU;
layout(constant_id = 52) const bool BIASED = false;
// A deferred RMSNorm: the producer emits residual * norm weight with its sums of squares, the consumer divides.
layout(constant_id = 53) const bool STARTS_NORM = false;
layout(constant_id = 54) const bool ENDS_NORM = false;

const bool MAKES_INPUT = EPILOGUE == GATED ? true : EPILOGUE == PROJECTED ? true : STARTS_NORM;

layout(push_constant) uniform Arguments {
    ReadChunks weights, inputs;
    Chunks outputs;
    ReadPairs bias;
    Pairs residual;
    ReadPairs norm_weights;
    Floats squares;  // [column][group of 16 rows]
    ReadPairs rotations;  // [column][pair of a head]
    ReadWords places;     // of each column in the KV cache
    Words keys, values;
    uint rows, first_row;        // of these weights, which may be one segment of a matrix
    uint columns, first_column;  // of this dispatch, which may be one chunk of a batch
    uint output_width;
    uint split_stride;  // in floats, between the splits' shares
    uint splits;
    float inverse_depth, epsilon;
    uint expert_range;  // of these weights: the first expert, and their count times 65,536
};

#include "buckets.glsl"

// A projection may end one norm and start another. The arguments are full, so it borrows one that it does not need.
Floats started_squares() { return EPILOGUE == PROJECTED ? Floats(keys) : squares; }

// What an epilogue reads besides the sums. A short kernel loads it first, since it comes from cold memory.
struct Extras {
    vec2 bias, up_bias, residual, shared_result, norm_weights, rotation;
    uint place;
};

Extras load_extras(uint row, uint column) {
    Extras extras;
    if (BIASED) extras.bias = bias.at[bias_row(row) / 2];
    if (BIASED && EPILOGUE == GATED) extras.up_bias = bias.at[bias_row(row) / 2 + 8];
    if (BUCKETED) extras.place = word_at(column);
    if (EPILOGUE == RESIDUAL) extras.residual = residual.at[(column * output_width + row) / 2];
    if (SHARED) {
        const uint slot = column * (USED + 1) + USED;
        extras.shared_result = ReadPairs(values).at[(slot * output_width + row) / 2] * Floats(rotations).at[slot];
    }
    if (STARTS_NORM) extras.norm_weights = norm_weights.at[row / 2];
    if (EPILOGUE == ROPE) {
        extras.rotation = rotations.at[(column * HEAD_SIZE + row % HEAD_SIZE) / 2];
        extras.place = places.at[column];
    }
    return extras;
}

vec2 activated(vec2 gate) {
    return ACTIVATION == GELU ? gelu(gate) : gate * sigmoid(gate);
}

vec2 gated(vec2 gate, vec2 up) {
    if (ACTIVATION == CLAMPED) return activated(1.702 * min(gate, 7)) / 1.702 * (clamp(up, -7, 7) + 1);
    return activated(gate) * up;
}

void store_head_pair(uint row, uint column, vec2 pair, Extras extras) {
    const uint halves = packHalf2x16(row < QUERY_WIDTH + KV_WIDTH ? rotated(pair, extras.rotation) : pair);
    const uint cached = cache_index(16, extras.place, (row - QUERY_WIDTH) / HEAD_SIZE % KV_HEADS, row % HEAD_SIZE);
    Words target = row < QUERY_WIDTH ? Words(outputs) : row < QUERY_WIDTH + KV_WIDTH ? keys : values;
    const uint at = row < QUERY_WIDTH ? (column * QUERY_WIDTH + row) / 2 : cached, width = QUERY_WIDTH + 2 * KV_WIDTH;
    if (width % 64 == 0 || row < width) target.at[at] = halves;
}

// Rows count from the matrix's first. `up` matters only when gated: it is the same pair of the next tile.
// Returns the next matmul's input, which the caller stores; other results are stored here.
vec2 finish_pair(uint row, uint column, vec2 sums, vec2 up, Extras extras) {
    if (BIASED) sums += extras.bias;
    if (SHARED) sums += extras.shared_result;
    const uint at = (column * output_width + row) / 2;
    if (EPILOGUE == GATED) return gated(sums, BIASED ? up + extras.up_bias : up);
    if (EPILOGUE == RESIDUAL) residual.at[at] = sums += extras.residual;
    if (EPILOGUE == PROJECTED) residual.at[at] = sums;
    if (EPILOGUE == STORE) Pairs(outputs).at[(BY_HEAD ? 0 : gl_WorkGroupID.z) * (split_stride / 2) + at] = sums;
    if (EPILOGUE == HALVES) Words(outputs).at[at] = packHalf2x16(sums);
    if (EPILOGUE == ROPE) store_head_pair(row, column, sums, extras);
    return sums;
}

const uint TILES_PER_OUTPUT = EPILOGUE == GATED ? 2 : 1;

uint output_row(uint row) { return EPILOGUE == GATED ? row / 32 * 16 + row % 16 : row; }

// The whole epilogue, for kernels that hold their sums in registers: float outputs, no deferred norm.
// `row` and `column` count within the dispatch.
void emit_inner_pair(uint row, uint column, vec2 sums, vec2 up, Extras extras) {
    row += start_row();
    column = target_column(first_column + column, extras.place);
    const vec2 result = finish_pair(row, column, sums, up, extras);
    if (MAKES_INPUT) store_pair(outputs, output_width, column, output_row(row), result);
}

// The same for a pair that may lie past the dispatch's edges.
void emit_pair(uint row, uint column, vec2 sums, vec2 up, Extras extras) {
    if (row < rows && column < columns && !is_padding(extras.place)) emit_inner_pair(row, column, sums, up, extras);
}

// Past the edges, these repeat the last tile (when gated, the last two) and the last column.
uint inner_row(uint row) { return min(row, rows - 16 * TILES_PER_OUTPUT + row % (16 * TILES_PER_OUTPUT)); }
uint inner_column(uint column) { return min(column, columns - 1); }

// Load several before emitting any: otherwise each pair waits for its own trip to memory.
Extras extras_to_emit(uint row, uint column) {
    return load_extras(start_row() + inner_row(row), first_column + inner_column(column));
}

// The steps of K that this workgroup's split covers, in multiples of `unit`.
uvec2 split_steps(uint steps, uint unit) {
    if (BY_HEAD) return uvec2(0, steps);
    const uint share = CEIL_DIV(CEIL_DIV(steps, unit), splits) * unit;
    return min(uvec2(gl_WorkGroupID.z, gl_WorkGroupID.z + 1) * share, steps);
}
