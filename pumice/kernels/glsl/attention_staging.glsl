// Brings blocks of keys and values to shared memory as halves, by way of registers, so that the next block loads
// while this one is used. A thread moves patches of eight keys by eight dimensions, and transposes those of values.
#include "half_cache.glsl"

const uint HEAD_CHUNKS = HEAD_SIZE / 8, KEY_CHUNKS = BLOCK_KEYS / 8;
// In chunks. Lines of odd length start in different banks.
const uint KEY_LINE = HEAD_CHUNKS + 1;   // a key's dimensions
const uint VALUE_LINE = KEY_CHUNKS + 1;  // a dimension's keys
const uint VALUES_AT = BLOCK_KEYS * KEY_LINE;
const uint BLOCK_CHUNKS = VALUES_AT + HEAD_SIZE * VALUE_LINE;
const uint PATCHES = HEAD_CHUNKS * KEY_CHUNKS;  // of keys, then as many of values
const uint THREAD_PATCHES = CEIL_DIV(2 * PATCHES, WORKGROUP);

shared uvec4 block[BLOCK_CHUNKS];

uvec4 next_patches[THREAD_PATCHES * 8];

// A patch's first key, and its chunk of the head. Neighbouring threads write neighbouring chunks.
uvec2 key_patch(uint index) { return uvec2(index / HEAD_CHUNKS * 8, index % HEAD_CHUNKS); }
uvec2 value_patch(uint index) { return uvec2(index % KEY_CHUNKS * 8, index / KEY_CHUNKS % HEAD_CHUNKS); }

void load_block(uint page, uint first_key) {
    UNROLL(round, THREAD_PATCHES) {
        const uint index = round * WORKGROUP + THREAD;
        const uvec2 at = index < PATCHES ? key_patch(index) : value_patch(index);
        if (index < PATCHES) {
            UNROLL(i, 8)
                next_patches[round * 8 + i] =
                    load_cached(keys, KEY_BITS, place_of(page, first_key + at.x + i), at.y * 8);
        } else if (index < 2 * PATCHES) {
            UNROLL(i, 8)
                next_patches[round * 8 + i] =
                    load_cached(values, VALUE_BITS, place_of(page, first_key + at.x + i), at.y * 8);
        }
    }
}

void stage_values(uint round, uvec2 at) {
    uvec4 halves[8];
    UNROLL(i, 8) halves[i] = cached_halves(next_patches[round * 8 + i], VALUE_BITS);
    UNROLL(dim, 8) {
        uvec4 turned;
        UNROLL(i, 4) {
            turned[i] = packFloat2x16(f16vec2(unpackFloat2x16(halves[2 * i][dim / 2])[dim % 2],
                                              unpackFloat2x16(halves[2 * i + 1][dim / 2])[dim % 2]));
        }
        block[VALUES_AT + (at.y * 8 + dim) * VALUE_LINE + at.x / 8] = turned;
    }
}

void stage_block() {
    UNROLL(round, THREAD_PATCHES) {
        const uint index = round * WORKGROUP + THREAD;
        const uvec2 at = key_patch(index);
        if (index < PATCHES)
            UNROLL(i, 8) block[(at.x + i) * KEY_LINE + at.y] = cached_halves(next_patches[round * 8 + i], KEY_BITS);
        else if (index < 2 * PATCHES) stage_values(round, value_patch(index));
    }
}

void attend(uint first_key);

// The including kernel has already loaded the first block.
void attend_blocks() {
    uint next_page = page_of(item.first_key + BLOCK_KEYS);
    [[dont_unroll]] for (uint first_key = item.first_key; first_key < item.end_key; first_key += BLOCK_KEYS) {
        barrier();
        stage_block();
        load_block(next_page, first_key + BLOCK_KEYS);
        next_page = page_of(first_key + 2 * BLOCK_KEYS);
        barrier();
        attend(first_key);
    }
}
