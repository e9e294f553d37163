#version 460
// Turns the ends of latent attention's queries, and caches the key: the normalised latent, then its turned part.
// Meanwhile a matmul writes the rest of the queries. One workgroup per token, and one thread per pair of the key.
#include "common.glsl"
#include "cache_store.glsl"

layout(push_constant) uniform Arguments {
    ReadPairs projected;  // [token][head][query_size], which ends with the part to turn
    ReadPairs latents;    // [token][HEAD_SIZE]
    ReadPairs norm_weights, rotations;
    ReadWords places;
    Words queries, keys;
    uint rank, query_size;
    float epsilon;
};

void main() {
    const uint column = gl_WorkGroupID.x, own = min(THREAD, HEAD_SIZE / 2 - 1), turning = (HEAD_SIZE - rank) / 2;
    const bool turns = own >= rank / 2;
    const vec2 rotation = rotations.at[column * turning + max(own, rank / 2) - rank / 2];
    const vec2 pair = latents.at[column * (HEAD_SIZE / 2) + own], factors = norm_weights.at[min(own, rank / 2 - 1)];
    const uint place = places.at[column];

    for (uint task = THREAD; task < GROUP * turning; task += WORKGROUP) {
        const uint next_head = column * GROUP + task / turning + 1, from_end = turning - task % turning;
        const vec2 query = projected.at[next_head * (query_size / 2) - from_end];
        queries.at[next_head * (HEAD_SIZE / 2) - from_end] =
            packHalf2x16(rotated(query, rotations.at[column * turning + task % turning]));
    }

    share(turns ? vec2(0) : pair * pair);
    vec2 squares = vec2(0);
    UNROLL(i, WORKGROUP / 16) squares += pairs[i * 16 + THREAD % 16];
    share(squares);
    squares = vec2(0);
    UNROLL(i, 16) squares += pairs[i];
    share(turns ? rotated(pair, rotation) : pair * factors * inversesqrt((squares.x + squares.y) / rank + epsilon));
    if (THREAD == own) store_cached(keys, KEY_BITS, place, 0, own * 2);
}
