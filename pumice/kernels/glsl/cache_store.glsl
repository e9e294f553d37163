// Writes to the KV cache in any of its types. Each thread shares a pair, with neighbours holding neighbouring pairs.
#extension GL_EXT_shader_16bit_storage : require
#include "kv_cache.glsl"

layout(buffer_reference, buffer_reference_align = 2) buffer Halves { float16_t at[]; };

shared vec2 pairs[WORKGROUP];

void share(vec2 pair) {
    barrier();
    pairs[THREAD] = pair;
    barrier();
}

// A word takes its quants in the order of cached_quants' masks: evens in the low half, odds in the high one.
void store_cached(Words cache, uint bits, uint place, uint head, uint dim) {
    if (bits == 16) {
        cache.at[cache_index(16, place, head, dim)] = packHalf2x16(pairs[THREAD]);
        return;
    }
    if (dim % (32 / bits) != 0) return;
    float extreme = 0, checksum = 0;
    UNROLL(i, 32) {
        const float value = pairs[THREAD / 16 * 16 + i / 2][i % 2];
        extreme = abs(value) > abs(extreme) ? value : extreme;
        checksum += value;
    }
    const float zero = float(1 << bits - 1), scale = isnan(checksum) ? checksum : extreme / (bits == 8 ? 127 : -8);
    uint word = 0;
    for (uint i = 0; i < 16 / bits; i++) {
        const uvec2 quants =
            uvec2(clamp(roundEven(pairs[THREAD + i] * (scale == 0 ? 0 : 1 / scale)) + zero, 0, 2 * zero - 1));
        word |= (quants.x | quants.y << 16) << i * bits;
    }
    cache.at[cache_index(bits, place, head, dim)] = word;
    if (dim % 32 == 0) Halves(cache).at[cache_scale_index(bits, place, head, dim)] = float16_t(scale);
}
