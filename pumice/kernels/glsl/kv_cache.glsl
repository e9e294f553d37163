// The KV cache of a layer: keys in one buffer and values in another, each [page][KV head][64 tokens].
// A quantised head lists its tokens' quants, then an fp16 scale for every 32 of them.

layout(constant_id = 40) const uint HEAD_SIZE = 64;
layout(constant_id = 41) const uint KV_HEADS = 1;
layout(constant_id = 42) const uint GROUP = 1;  // query heads per KV head
layout(constant_id = 43) const uint KEY_BITS = 16;
layout(constant_id = 44) const uint VALUE_BITS = 16;

const uint PAGE_TOKENS = 64;
const uint QUERY_WIDTH = HEAD_SIZE * KV_HEADS * GROUP;
const uint KV_WIDTH = HEAD_SIZE * KV_HEADS;

// A token's place is page * 64 + its offset in the page. These count octets: eight dimensions, or `bits` bytes.
uint head_start(uint bits, uint place, uint head) {
    const uint head_octets = PAGE_TOKENS * HEAD_SIZE / 8 * (2 * bits + (bits < 16 ? 1 : 0)) / (2 * bits);
    return (place / PAGE_TOKENS * KV_HEADS + head) * head_octets;
}

uint octet_index(uint bits, uint place, uint head, uint dim) {
    return head_start(bits, place, head) + place % PAGE_TOKENS * (HEAD_SIZE / 8) + dim / 8;
}

// In words.
uint cache_index(uint bits, uint place, uint head, uint dim) {
    return octet_index(bits, place, head, dim) * (bits / 4) + dim % 8 * bits / 32;
}

// In halves.
uint cache_scale_index(uint bits, uint place, uint head, uint dim) {
    const uint scales_start = (head_start(bits, place, head) + PAGE_TOKENS * HEAD_SIZE / 8) * (bits / 2);
    return scales_start + place % PAGE_TOKENS * (HEAD_SIZE / 32) + dim / 32;
}

vec2 rotated(vec2 pair, vec2 cos_sin) {
    return vec2(pair.x * cos_sin.x - pair.y * cos_sin.y, pair.x * cos_sin.y + pair.y * cos_sin.x);
}
