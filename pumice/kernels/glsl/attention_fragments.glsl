// Flash attention in matrix fragments: scores, weights and sums never leave a subgroup's registers.
// The including kernel sets ROW_TILES (of 16 rows) and KEY_TILES (of 16 keys), which a subgroup takes at a time.
#include "half_cache.glsl"

const uint SLABS = HEAD_SIZE / 64;

// 16 keys by 64 dimensions of K or V, four chunks in each lane.
struct Slab {
    uvec4 chunks[4];
};

// Chunk 2 * octet + side: a key of that octet, as two fragments. Queries list their dimensions in the same order.
Slab load_keys(uint page, uint first_key, uint slab) {
    const uint lane = THREAD % 32;
    Slab loaded;
    UNROLL(i, 4) {
        const uint place = place_of(page, first_key + i / 2 * 8 + lane / 4);
        loaded.chunks[i] = load_cached(keys, KEY_BITS, place, slab * 64 + i % 2 * 32 + lane % 4 * 8);
    }
    return loaded;
}

// Eight dimensions of each of the four keys whose weights this lane holds.
Slab load_values(uint page, uint first_key, uint slab) {
    const uint lane = THREAD % 32;
    Slab loaded;
    UNROLL(i, 4) {
        const uint place = place_of(page, first_key + i / 2 * 8 + lane % 4 * 2 + i % 2);
        loaded.chunks[i] = load_cached(values, VALUE_BITS, place, slab * 64 + lane / 4 * 8);
    }
    return loaded;
}

Slab key_fragments(Slab loaded) {
    UNROLL(i, 4) loaded.chunks[i] = cached_halves(loaded.chunks[i], KEY_BITS);
    return loaded;
}

// Transposed: chunk i has the four keys at dimension 2i, then at 2i + 1.
Slab value_fragments(Slab loaded) {
    UNROLL(i, 4) loaded.chunks[i] = cached_halves(loaded.chunks[i], VALUE_BITS);
    Slab turned;
    UNROLL(i, 4) UNROLL(side, 2) {
        const f16vec2 first = unpackFloat2x16(loaded.chunks[side * 2][i]), second = unpackFloat2x16(loaded.chunks[side * 2 + 1][i]);
        turned.chunks[i][side] = packFloat2x16(f16vec2(first.x, second.x));
        turned.chunks[i][side + 2] = packFloat2x16(f16vec2(first.y, second.y));
    }
    return turned;
}

// The including kernel says where the fragments of the current keys are.
uvec4 key_chunk(uint key_tile, uint slab, uint chunk);
uvec4 value_chunk(uint key_tile, uint slab, uint chunk);

// A lane has two rows in each row tile; "own" rows number them.
uint subgroup_first_row;
uvec4 own_queries[ROW_TILES * 2 * SLABS * 2];
float largest[ROW_TILES * 2], weight[ROW_TILES * 2];
Sums sums[ROW_TILES * SLABS * 8];

uint row_of(uint own) { return subgroup_first_row + own * 8 + THREAD % 32 / 4; }
bool in_use(uint own) { return own * 8 < BLOCK_ROWS; }

void begin_rows(uint first_row) {
    subgroup_first_row = first_row;
    UNROLL(own, ROW_TILES * 2) {
        largest[own] = NOTHING.largest;
        weight[own] = 0;
        UNROLL(i, SLABS * 2) own_queries[own * SLABS * 2 + i] = in_use(own) ? load_query(row_of(own), i * 32 + THREAD % 4 * 8) : uvec4(0);
    }
    UNROLL(i, ROW_TILES * SLABS * 8) sums[i] = Sums(0);
}

const uint KEY_OCTETS = KEY_TILES * 2;
uint key_weights[ROW_TILES * 2 * KEY_OCTETS];  // pairs of halves

// The online softmax of one row: turns its scores into key_weights, and rescales what was summed before.
void weigh_keys(uint own, vec2 scores[KEY_OCTETS]) {
    float top = largest[own];
    UNROLL(octet, KEY_OCTETS) top = max(top, max(scores[octet].x, scores[octet].y));
    top = max(top, subgroupShuffleXor(top, 1));
    top = max(top, subgroupShuffleXor(top, 2));
    const float keep = exp2(largest[own] - top);
    largest[own] = top;
    weight[own] *= keep;
    UNROLL(i, SLABS * 8) UNROLL(side, 2) sums[own / 2 * SLABS * 8 + i][own % 2 * 2 + side] *= keep;
    UNROLL(octet, KEY_OCTETS) {
        const vec2 shares = exp2(scores[octet] - top);
        weight[own] += shares.x + shares.y;
        key_weights[own * KEY_OCTETS + octet] = packHalf2x16(shares);
    }
}

void attend(uint first_key) {
    Sums products[ROW_TILES * KEY_OCTETS];
    UNROLL(i, ROW_TILES * KEY_OCTETS) products[i] = Sums(0);
    UNROLL(i, SLABS * 2) UNROLL(octet, KEY_OCTETS) {
        const uvec4 key = key_chunk(octet / 2, i / 2, octet % 2 * 2 + i % 2);
        UNROLL(which, 2) UNROLL(tile, ROW_TILES) {
            const uvec4 upper = own_queries[tile * SLABS * 4 + i], lower = own_queries[tile * SLABS * 4 + SLABS * 2 + i];
            const uint at = tile * KEY_OCTETS + octet;
            products[at] = multiply_add(half_of(upper, which), half_of(lower, which), half_of(key, which), products[at]);
        }
    }

    const bool unmasked = sees_all(subgroup_first_row, subgroup_first_row + ROW_TILES * 16 - 1, first_key, KEY_TILES * 16);
    UNROLL(own, ROW_TILES * 2) {
        vec2 scores[KEY_OCTETS];
        UNROLL(octet, KEY_OCTETS) UNROLL(side, 2) {
            scores[octet][side] = scaled_score(products[own / 2 * KEY_OCTETS + octet][own % 2 * 2 + side]);
        }
        if (in_use(own) && !unmasked) UNROLL(octet, KEY_OCTETS) UNROLL(side, 2) {
            scores[octet][side] = masked_score(scores[octet][side], row_of(own), first_key + octet * 8 + THREAD % 4 * 2 + side);
        }
        if (in_use(own)) weigh_keys(own, scores);
        else UNROLL(octet, KEY_OCTETS) key_weights[own * KEY_OCTETS + octet] = 0;
    }

    UNROLL(key_tile, KEY_TILES) UNROLL(i, SLABS * 4) {
        const uvec4 value = value_chunk(key_tile, i / 4, i % 4);
        UNROLL(which, 2) UNROLL(tile, ROW_TILES) {
            const uint upper = tile * 2 * KEY_OCTETS + key_tile * 2, lower = upper + KEY_OCTETS, at = tile * SLABS * 8 + i * 2 + which;
            sums[at] = multiply_add(uvec2(key_weights[upper], key_weights[upper + 1]), uvec2(key_weights[lower], key_weights[lower + 1]),
                                    half_of(value, which), sums[at]);
        }
    }
}

void end_rows() {
    UNROLL(own, ROW_TILES * 2) {
        weight[own] += subgroupShuffleXor(weight[own], 1);
        weight[own] += subgroupShuffleXor(weight[own], 2);
    }
}

// A lane ends with 16 consecutive dimensions of each slab: eight pairs.
uint result_dim(uint pair) { return pair / 8 * 64 + THREAD % 4 * 16 + pair % 8 * 2; }

Partial result(uint own, uint pair) {
    const uint at = own / 2 * SLABS * 8 + pair / 8 * 8 + pair % 4 * 2, element = own % 2 * 2 + pair % 8 / 4;
    return Partial(vec2(sums[at][element], sums[at + 1][element]), largest[own], weight[own]);
}
