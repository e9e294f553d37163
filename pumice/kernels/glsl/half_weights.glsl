// Decodes weights to fp16 with a mask and one multiply-add per pair, and no conversion: a quant's bits, read as
// an fp16 subnormal, are already quant * 2^-24. The rows' gains keep the products well inside fp16's range.
// A device that flushes subnormals fails verification, and gets other kernels.

// What sums of these weights must be multiplied by, besides the gain.
float half_weight_unit() { return QUANTISED ? 16777216.0 : 1.0; }

// The second row's nibbles are not shifted down: they read as 16 times their value, and its scale makes up for that.
const bool PLAIN_NIBBLES = HAS_CODEBOOK ? false : QUANT_BITS == 4;

struct HalfScaling {
    f16vec2 scales, offsets;  // of the two rows
};

HalfScaling half_scaling(Cell cell, uint lane) {
    f16vec2 scales = unpackFloat2x16(cell.scales);
    if (HAS_SUPERS) {
        // In the mantissa of 1024.0, a code reads as 1024 + code.
        const f16vec2 codes = unpackFloat2x16(scale_codes(cell, lane) | 0x64006400);
        scales = (codes - unpackFloat2x16(0x64006400 + SCALE_ZERO * 0x00010001)) * unpackFloat2x16(cell.supers.x);
    }
    if (TINY_FLOATS) return HalfScaling(scales * f16vec2(1.0 / 512), f16vec2(0));  // to the unit of the others
    const f16vec2 per_bit = PLAIN_NIBBLES ? scales * f16vec2(1, 1.0 / 16) : scales;
    if (!HAS_MINIMUM) return HalfScaling(per_bit, scales * unpackFloat2x16(ZERO * 0x00010001));
    const uint counts = HAS_SUPERS ? minimum_codes(cell, lane) : 0x00010001;
    return HalfScaling(per_bit, unpackFloat2x16(counts) * unpackFloat2x16(cell.supers.y));
}

// Tiny floats need no codebook here, whose lookups would take longer than reading them. They read as value * 2^-14.
f16vec2 tiny_pair(uint word, uint quad, uint pair) {
    const uint magnitudes = moved(word, tiny_magnitude_shift(quad, pair), 9);
    if (pair == 0) return unpackFloat2x16(magnitudes & 0x8e008e00);
    return unpackFloat2x16(magnitudes & 0x0e000e00 | moved(word, tiny_sign_shift(quad, pair), 15) & 0x80008000);
}

// A quad's weights in column order, as two words of two halves.
uvec2 half_weights(Cell cell, HalfScaling scaling, uint row, uint quad) {
    if (QUANT_BITS == 16 && !BFLOAT) {
        const uvec4 chunk = cell.chunks[row * 2 + quad / 2];
        return quad % 2 == 0 ? chunk.xy : chunk.zw;
    }
    if (!QUANTISED) {
        const vec4 values = float_weights(cell, 0, row, quad);
        return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
    }
    if (TINY_FLOATS) {
        const f16vec2 scale = f16vec2(scaling.scales[row]);
        const uint word = cell.chunks[0][row * 2 + quad / 2];
        return uvec2(packFloat2x16(tiny_pair(word, quad, 0) * scale), packFloat2x16(tiny_pair(word, quad, 1) * scale));
    }
    const uint bytes = quants(cell, row, quad);
    const bool paired = HAS_CODEBOOK ? QUANT_BITS == 4 : false;
    uvec2 pairs = paired ? paired_entries(cell, row, quad) : uvec2(bytes, bytes >> 8) & 0x00ff00ff;
    if (PLAIN_NIBBLES) pairs = uvec2(cell.chunks[0][quad], cell.chunks[0][quad] >> 8) & 0x000f000fu << 4 * row;
    const f16vec2 scale = f16vec2(scaling.scales[row]), offset = f16vec2(-scaling.offsets[row]);
    if (SCALING == ODD_NIBBLE) {
        // These weights are small beside ZERO, so a device that rounds within its multiply-add would spoil them.
        const f16vec2 zero = unpackFloat2x16(ZERO * 0x00010001);
        return uvec2(packFloat2x16((unpackFloat2x16(pairs.x) - zero) * scale),
                     packFloat2x16((unpackFloat2x16(pairs.y) - zero) * scale));
    }
    return uvec2(packFloat2x16(fma(unpackFloat2x16(pairs.x), scale, offset)),
                 packFloat2x16(fma(unpackFloat2x16(pairs.y), scale, offset)));
}

// Eight of a row's weights: its first two quads, or its last two.
uvec4 half_chunk(Cell cell, uint lane, uint row, uint side) {
    const HalfScaling scaling = half_scaling(cell, lane);
    return uvec4(half_weights(cell, scaling, row, side * 2), half_weights(cell, scaling, row, side * 2 + 1));
}
