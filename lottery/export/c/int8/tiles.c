/* The inner loops of convolutions, linear layers and residual additions. One output channel is its
 * bias plus a list of terms, each a weight times the source's bytes from the term's offset on. */

enum activation { RELU, RELU6, HARDSIGMOID, HARDSWISH, SIGMOID, SILU, LOGIT };

struct tile_job {
    const uint8_t *in;
    uint8_t *out;
    uint32_t *offsets;
    int16_t *weights;
    const uint32_t *offsets_end; /* There are 2, 4, 6 or more terms. */
    int32_t bias, parameter;
    int32_t output_offset;    /* The zero point plus one half, with 7 fractional bits. */
    int32_t width, row_count; /* The width is a multiple of 4. */
    int32_t in_row_gap, out_row_gap;
};

static const int16_t sigmoid_table[] = {$sigmoid_table};

/* `total` counts steps of the output, with 12 fractional bits. A gate has 11 bits. RELU serves
 * linear layers too, whose zero point is part of the bias. */
INLINE int32_t apply_activation(enum activation activation, int32_t total, int32_t parameter,
                                int32_t output_offset) {
    if (activation == RELU) return SATURATE(total, 12, 8);
    if (activation == RELU6) return clamp_int32(total >> 12, 0, parameter);
    int32_t gate = multiply_high(total, parameter, 1024);
#if HAS_DSP
    gate = (int32_t)__usat(gate, 11);
#else
    gate = clamp_int32(gate, 0, 2047);
#endif
    if (activation == SIGMOID || activation == SILU) {
        const int16_t *entry = &sigmoid_table[gate >> 5];
        gate = entry[0] + ((entry[1] - entry[0]) * (gate & 31) >> 5);
    }
    if (activation == SIGMOID || activation == HARDSIGMOID) return (gate * 255 + 1024) >> 11;
    return SATURATE(multiply_high(total, gate, output_offset), 7, 8);
}

struct tile {
    int32_t a, b, c, d;
};

/* Returns the sums of four adjacent pixels, whose sources are `step` bytes apart. */
INLINE struct tile sum_terms(const struct tile_job *job, const uint8_t *in, int32_t step) {
    struct tile tile = {job->bias, job->bias, job->bias, job->bias};
    const uint32_t *offsets = job->offsets;
    const int16_t *weights = job->weights;
    do {
        const uint8_t *x = in + offsets[0], *y = in + offsets[1];
        const int32_t x_weight = weights[0], y_weight = weights[1];
        tile.a += x_weight * x[0], tile.b += x_weight * x[step];
        tile.c += x_weight * x[2 * step], tile.d += x_weight * x[3 * step];
        tile.a += y_weight * y[0], tile.b += y_weight * y[step];
        tile.c += y_weight * y[2 * step], tile.d += y_weight * y[3 * step];
        offsets += 2, weights += 2;
    } while (offsets != job->offsets_end);
    return tile;
}

#if HAS_DSP
/* Each macro adds two terms to the sums `a` to `d`. Each SMLAD multiplies one pixel of both. */
#define LOAD_PAIR "ldrd %[x], %[y], [%[offsets]], #8\n ldr %[pair], [%[weights]], #4\n"
#define ADD_CONTIGUOUS_PAIR(a, b, c, d) \
    LOAD_PAIR "ldr %[x], [%[in], %[x]]\n ldr %[y], [%[in], %[y]]\n" \
    "pkhbt %[t], %[x], %[y], lsl #16\n pkhtb %[y], %[y], %[x], asr #16\n" \
    "uxtb16 %[x], %[t]\n smlad %[a], %[x], %[pair], %[" #a "]\n" \
    "uxtb16 %[x], %[t], ror #8\n smlad %[b], %[x], %[pair], %[" #b "]\n" \
    "uxtb16 %[x], %[y]\n smlad %[c], %[x], %[pair], %[" #c "]\n" \
    "uxtb16 %[x], %[y], ror #8\n smlad %[d], %[x], %[pair], %[" #d "]\n"
#define ADD_PIXEL(sum, addend, index) \
    "ldrb %[t], [%[x], #" #index "]\n smlabb %[" #sum "], %[t], %[pair], %[" #addend "]\n" \
    "ldrb %[t], [%[y], #" #index "]\n smlabt %[" #sum "], %[t], %[pair], %[" #sum "]\n"
#define ADD_ALTERNATE_PAIR(a_in, b_in, c_in, d_in) \
    LOAD_PAIR "add %[x], %[in]\n add %[y], %[in]\n" \
    ADD_PIXEL(a, a_in, 0) ADD_PIXEL(b, b_in, 2) ADD_PIXEL(c, c_in, 4) ADD_PIXEL(d, d_in, 6)
/* The first pair starts from the bias, which is in `d`. The loop adds two pairs, and an odd number
 * of them enters it halfway. */
#define SUM_PAIRS(ADD_PAIR) \
    __asm__(ADD_PAIR(d, d, d, d) \
            "subs %[t], %[end], %[offsets]\n beq 3f\n tst %[t], #8\n bne 2f\n" \
            "1:\n" ADD_PAIR(a, b, c, d) \
            "2:\n" ADD_PAIR(a, b, c, d) "cmp %[offsets], %[end]\n bne 1b\n 3:" \
            : [a] "=&r"(a), [b] "=&r"(b), [c] "=&r"(c), [d] "+&r"(d), [offsets] "+&r"(offsets), \
              [weights] "+&r"(weights), [x] "=&r"(x), [y] "=&r"(y), [t] "=&r"(t), \
              [pair] "=&r"(pair) \
            : [in] "r"(in), [end] "r"(end) \
            : "cc", "memory")

/* Returns the same sums as sum_terms. */
INLINE struct tile sum_terms_dsp(const struct tile_job *job, const uint8_t *in, int32_t step) {
    const uint32_t *offsets = job->offsets, *const end = job->offsets_end;
    const int16_t *weights = job->weights;
    int32_t a, b, c, d = job->bias, x, y, t, pair;
    if (step == 1) SUM_PAIRS(ADD_CONTIGUOUS_PAIR);
    else if (step == 2) SUM_PAIRS(ADD_ALTERNATE_PAIR);
    else return sum_terms(job, in, step);
    return (struct tile){a, b, c, d};
}
#define SUM_TERMS sum_terms_dsp

/* The compiler would merge four byte stores into one, which takes more instructions. */
INLINE void store_byte(uint8_t *target, int32_t value) {
    __asm__("strb %1, %0" : "=m"(*target) : "r"(value));
}
#else
#define SUM_TERMS sum_terms
INLINE void store_byte(uint8_t *target, int32_t value) { *target = (uint8_t)value; }
#endif

INLINE void compute_tiles(const struct tile_job *job, enum activation activation, int32_t step) {
    const uint8_t *in = job->in;
    uint8_t *out = job->out;
    for (int32_t rows_left = job->row_count;; in += job->in_row_gap, out += job->out_row_gap) {
        const uint8_t *const out_end = out + job->width;
        do {
            const struct tile tile = SUM_TERMS(job, in, step);
            if (activation == LOGIT) {
                store_word(out, (uint32_t)tile.a);
            } else {
                const int32_t parameter = job->parameter, offset = job->output_offset;
                store_byte(out, apply_activation(activation, tile.a, parameter, offset));
                store_byte(out + 1, apply_activation(activation, tile.b, parameter, offset));
                store_byte(out + 2, apply_activation(activation, tile.c, parameter, offset));
                store_byte(out + 3, apply_activation(activation, tile.d, parameter, offset));
            }
            in += 4 * step, out += 4;
        } while (out != out_end);
        if (!--rows_left) break;
    }
}
