/* The description of the network, and the arithmetic that the kernels share. */

#if defined(__ARM_FEATURE_SIMD32) && defined(__thumb2__) && defined(__GNUC__) && \
    !defined(__ARM_BIG_ENDIAN)
#define HAS_DSP 1
#include <arm_acle.h>
#else
#define HAS_DSP 0
#endif

/* A KERNEL is compiled once, so that the code size does not depend on the number of layers. */
#if defined(__clang__)
#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline, unused))
#elif defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline, noclone, unused))
#else
#define INLINE static inline
#define KERNEL static inline
#endif

struct context;
struct tile_job;

/* One call of a layer. It computes the rows from `first_row` to before `end_row`. */
struct step {
    uint16_t layer;
    int16_t first_row, end_row;
    int16_t first_stored_row; /* Earlier rows are no longer needed. Top padding is negative. */
};

struct source {
    const int32_t *taps; /* The offset of each position in a convolution's window, if several. */
    int32_t offset;      /* The offset of the only position otherwise. */
    uint16_t layer;
    uint8_t keeps_cursor, tap_bits;
};

/* A layer's output is a plane of bytes for each channel, which holds all rows or a window of them.
 * The `row_stride - width` bytes before and after each row are padding. */
struct layer {
    void (*run)(const struct context *, const struct layer *, const struct step *);
    void (*compute_tiles)(const struct tile_job *);
    const uint8_t *records;     /* The constants of each channel, in the format of `run`. */
    const uint8_t *zero_points; /* The padding byte of each channel, unless all are 0. */
    const struct source *sources;
    uint32_t start, plane_stride, workspace, term_capacity;
    uint16_t channels, height, width, row_stride, top_padding, bottom_padding;
    uint16_t source_count, row_step, column_step, has_parameters;
};

struct context {
    uint8_t *scratch;
    const struct layer *layers;
    const void *image;
    void (*load_pixels)(const void *image, int channel, int32_t first, uint8_t *out);
    int16_t first_stored_rows[LAYER_COUNT];
};

/* Returns the offset in the scratch memory of a row of a layer's first plane. */
INLINE uint32_t get_row_offset(const struct context *context, int layer_index, int row) {
    const struct layer *layer = &context->layers[layer_index];
    const int32_t stored_row = row - context->first_stored_rows[layer_index];
    return layer->start + (uint32_t)(stored_row * layer->row_stride);
}

INLINE uint8_t *get_row(const struct context *context, int layer_index, int row) {
    return context->scratch + get_row_offset(context, layer_index, row);
}

INLINE uint32_t read_uint16(const uint8_t *bytes) { return bytes[0] | (uint32_t)bytes[1] << 8; }

INLINE int32_t read_int32(const uint8_t *bytes) {
    return (int32_t)(read_uint16(bytes) | read_uint16(bytes + 2) << 16);
}

INLINE uint32_t load_word(const void *source) {
    uint32_t word;
    memcpy(&word, source, 4);
    return word;
}

INLINE void store_word(void *target, uint32_t word) { memcpy(target, &word, 4); }

/* Copies in ascending order, so the ranges may overlap if `target` is the lower one. */
INLINE void copy_bytes(uint8_t *target, const uint8_t *source, int32_t count) {
    const uint8_t *end = source + (count & ~3);
    for (; source != end; source += 4, target += 4) store_word(target, load_word(source));
    if (count & 2) *target++ = *source++, *target++ = *source++;
    if (count & 1) *target = *source;
}

/* SATURATE shifts `value` right, and clamps it to an unsigned number of `bits` bits.
 * multiply_high returns (a * b >> 16) + c, for a `b` of 16 bits. */
#if HAS_DSP
#define SATURATE(value, shift, bits) \
    __extension__({ \
        int32_t saturated; \
        __asm__("usat %0, %2, %1, asr %3" : "=r"(saturated) : "r"(value), "n"(bits), "n"(shift)); \
        saturated; \
    })
INLINE int32_t multiply_high(int32_t a, int32_t b, int32_t c) { return __smlawb(a, b, c); }
#else
#define SATURATE(value, shift, bits) clamp_int32((value) >> (shift), 0, (1 << (bits)) - 1)
INLINE int32_t multiply_high(int32_t a, int32_t b, int32_t c) {
    return (int32_t)((int64_t)a * b >> 16) + c;
}
#endif
