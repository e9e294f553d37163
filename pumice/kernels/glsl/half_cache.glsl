// Eight dimensions from load_cached as halves, for kernels with fp16 arithmetic.
uvec4 cached_halves(uvec4 stored, uint bits) {
    if (bits == 16) return stored;
    // In the mantissa of 1024.0, a quant reads as 1024 + quant.
    const f16vec2 zero = unpackFloat2x16(0x64006400 + (0x00010001 << bits - 1));
    const f16vec2 scale = unpackFloat2x16(stored.w >> stored.z).xx;
    uvec4 halves;
    UNROLL(pair, 4)
        halves[pair] = packFloat2x16((unpackFloat2x16(cached_quants(stored, bits, pair) | 0x64006400) - zero) * scale);
    return halves;
}
