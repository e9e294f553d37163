#version 460
// Makes latent attention's inputs. A query is its absorbed part, then its turned part; the cached key is the
// normalised latent, then its turned part. One workgroup per head, one more for the key, and one thread per pair.
#include "common.glsl"
#include "cache_store.glsl"

layout(push_constant) uniform Arguments {
    ReadPairs absorbed;   // [token][head][rank]
    ReadPairs projected;  // [token][head][query_size], which ends with the part to turn
    ReadPairs latents;    // [token][HEAD_SIZE]
    ReadPairs norm_weights, rotations;
    ReadWords places;
    Words queries, keys;
    uint rank, query_size;
    float epsilon;
};

void main() {
    const uint head = gl_WorkGroupID.x, column = gl_WorkGroupID.y, own = min(THREAD, HEAD_SIZE / 2 - 1);
    const uint turning = (HEAD_SIZE - rank) / 2, pick = column * GROUP + min(head, GROUP - 1);
    const bool turns = own >= rank / 2;
    const vec2 rotation = rotations.at[column * turning + max(own, rank / 2) - rank / 2];
    if (head < GROUP) {
        const vec2 pair = turns ? rotated(projected.at[(pick + 1) * (query_size / 2) + own - HEAD_SIZE / 2], rotation)
                                : absorbed.at[pick * (rank / 2) + own];
        if (THREAD == own) queries.at[pick * (HEAD_SIZE / 2) + own] = packHalf2x16(pair);
        return;
    }
    const vec2 pair = latents.at[column * (HEAD_SIZE / 2) + own], factors = norm_weights.at[min(own, rank / 2 - 1)];
    const uint place = places.at[column];
    share(turns ? vec2(0) : pair * pair);
    vec2 squares = vec2(0);
    UNROLL(i, WORKGROUP / 16) squares += pairs[i * 16 + THREAD % 16];
    share(squares);
    squares = vec2(0);
    UNROLL(i, 16) squares += pairs[i];
    share(turns ? rotated(pair, rotation) : pair * factors * inversesqrt((squares.x + squares.y) / rank + epsilon));
    if (THREAD == own) store_cached(keys, KEY_BITS, place, 0, own * 2);
}
