/* The kernels. Each is inlined into every layer that uses it, so that all sizes are constants. */

#ifndef __GNUC__
#error "This file needs the vector extensions of gcc or clang."
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
    f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#define LANE_INDEX(lane) (lane)
#define EVEN_LANE_INDEX(lane) (2 * (lane))

#define MAX_TILE_VECTORS 12 /* The maximum number of accumulators that stay in registers. */

#define KERNEL static inline __attribute__((always_inline, unused))
#define LAYER static __attribute__((noinline))
#ifdef __clang__
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 12")
#endif

typedef float float_vector __attribute__((vector_size(4 * LANES)));
typedef int32_t int_vector __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

KERNEL float_vector load_vector(const float *source) { return *(const unaligned_vector *)source; }
KERNEL void store_vector(float *target, float_vector v) { *(unaligned_vector *)target = v; }
KERNEL float_vector broadcast(float x) { return x - (float_vector){0}; }
KERNEL int_vector get_lane_indices(int first) {
    return first + (int_vector){EACH_LANE(LANE_INDEX)};
}
KERNEL float_vector mask_lanes(int_vector mask, float_vector v) {
    return (float_vector)(mask & (int_vector)v);
}
KERNEL float_vector select_lanes(int_vector is_a, float_vector a, float_vector b) {
    return (float_vector)((is_a & (int_vector)a) | (~is_a & (int_vector)b));
}
KERNEL int count_vectors(int floats) { return (floats + LANES - 1) / LANES; }

/* On 32-bit Arm, gcc emits NEON float arithmetic only for explicit intrinsics. */
#ifdef __ARM_NEON
#include <arm_neon.h>
KERNEL float_vector max_lanes(float_vector a, float_vector b) { return vmaxq_f32(a, b); }
#else
KERNEL float_vector max_lanes(float_vector a, float_vector b) { return select_lanes(a > b, a, b); }
#endif
#if defined(__ARM_NEON) && !defined(__aarch64__)
KERNEL float_vector multiply_add(float_vector total, float_vector a, float_vector b) {
    return vmlaq_f32(total, a, b);
}
#else
KERNEL float_vector multiply_add(float_vector total, float_vector a, float_vector b) {
    return total + a * b;
}
#endif

KERNEL float_vector load_strided(int step, const float *source) {
    float_vector v = load_vector(source);
    if (step == 2) {
#ifdef __clang__
        v = __builtin_shufflevector(v, load_vector(source + LANES), EACH_LANE(EVEN_LANE_INDEX));
#else
        v = __builtin_shuffle(v, load_vector(source + LANES),
                              (int_vector){EACH_LANE(EVEN_LANE_INDEX)});
#endif
    } else if (step > 2) {
        for (int lane = 1; lane < LANES; lane++) v[lane] = source[lane * step];
    }
    return v;
}

enum activation { LINEAR, RELU, RELU6, HARDSIGMOID, HARDSWISH, SIGMOID, SILU };

KERNEL float_vector apply_relu6(float_vector v) {
    return select_lanes(v < broadcast(6), max_lanes(v, broadcast(0)), broadcast(6));
}

static __attribute__((noinline, unused)) float_vector apply_sigmoid(float_vector v) {
    for (int lane = 0; lane < LANES; lane++) v[lane] = 1 / (1 + expf(-v[lane]));
    return v;
}

KERNEL float_vector apply_activation(enum activation activation, float_vector v) {
    switch (activation) {
    case RELU: return max_lanes(v, broadcast(0));
    case RELU6: return apply_relu6(v);
    case HARDSIGMOID: return apply_relu6(v + 3) * (1.0f / 6);
    case HARDSWISH: return apply_relu6(v + 3) * (1.0f / 6) * v;
    case SIGMOID: return apply_sigmoid(v);
    case SILU: return apply_sigmoid(v) * v;
    default: return v;
    }
}

/* An array of unsigned integers: `narrow` if they all fit in 16 bits, and otherwise `wide`. */
struct index_table {
    const uint16_t *narrow;
    const uint32_t *wide;
};

KERNEL size_t get_entry(struct index_table entries, size_t i) {
    return entries.narrow ? entries.narrow[i] : entries.wide[i];
}

/* The location of a feature map in the scratch memory, in floats. Each live channel is a plane.
 * The floats between rows, between planes and in the `leading_padding` before `start` are zero,
 * and serve as the padding of the layers that read the map. */
struct feature_map {
    int start, leading_padding, channels, height, width, row_stride, plane_stride;
};

struct window {
    int size, stride, padding;
};

KERNEL int get_span(struct feature_map in) { return (in.height - 1) * in.row_stride + in.width; }

KERNEL void clear_planes(float *scratch, struct feature_map out, int plane_count) {
    memset(scratch + out.start - out.leading_padding, 0,
           sizeof(float) * (size_t)(out.leading_padding + plane_count * out.plane_stride));
}

/* Reads the interleaved bytes `rgb`, or the float planes `image` if `rgb` is NULL. */
KERNEL void normalize_image(float *scratch, struct feature_map out, const float *image,
                            const unsigned char *rgb, struct index_table channels,
                            const float *scales, const float *shifts) {
    clear_planes(scratch, out, out.channels);
    for (int c = 0; c < out.channels; c++) {
        const size_t channel = get_entry(channels, c);
        const float scale = scales[c], shift = shifts[c];
        for (int y = 0; y < out.height; y++) {
            float *target = scratch + out.start + c * out.plane_stride + y * out.row_stride;
            if (rgb)
                for (int i = 0; i < out.width; i++)
                    target[i] = rgb[3 * (y * out.width + i) + channel] / 255.0f;
            const float *source = rgb ? target : image + (channel * out.height + y) * out.width;
            int x = 0;
            for (; x + LANES <= out.width; x += LANES)
                store_vector(target + x, load_vector(source + x) * scale + shift);
            for (; x < out.width; x++) target[x] = source[x] * scale + shift;
        }
    }
}

/* Copies floats that are `column_step` apart from rows that are `row_step` floats apart, so that a
 * strided convolution reads consecutive floats. */
KERNEL void gather_strided(float *scratch, struct feature_map out, const float *in,
                           struct index_table origins, int row_step, int column_step) {
    for (int c = 0; c < out.channels; c++) {
        const float *source = in + get_entry(origins, c);
        float *target = scratch + out.start + c * out.plane_stride;
        for (int y = 0; y < out.height; y++, source += row_step, target += out.row_stride)
            for (int x = 0; x < out.row_stride; x += LANES)
                store_vector(target + x, load_strided(column_step, source + x * column_step));
    }
}

/* Computes convolutions, linear layers and residual additions. An output channel is its bias plus
 * `counts` terms, each a weight times the slice of `in` that starts at the term's offset. */
KERNEL void sum_terms(float *scratch, struct feature_map out, const float *in,
                      struct index_table counts, struct index_table offsets, const float *weights,
                      const float *biases, enum activation activation) {
    const int vector_count = count_vectors(get_span(out));
    const int tile_count = (vector_count + MAX_TILE_VECTORS - 1) / MAX_TILE_VECTORS;
    const int n = (vector_count + tile_count - 1) / tile_count;
    /* A narrow tile has several accumulators per vector, to hide the latency of additions. */
    const int accumulator_count = n <= 2 ? 4 / n : 1;
    clear_planes(scratch, out, 0);
    for (int tile = 0; tile < tile_count; tile++) {
        const int first = clamp_int32(tile * n, 0, vector_count - n) * LANES;
        int_vector is_pixel[MAX_TILE_VECTORS];
        UNROLL for (int i = 0; i < n; i++) {
            const int_vector index = get_lane_indices(first + i * LANES);
            is_pixel[i] = (index % out.row_stride < out.width) & (index < get_span(out));
        }
        size_t k = 0;
        for (int c = 0; c < out.channels; c++) {
            const size_t end = k + get_entry(counts, c);
            float_vector total[MAX_TILE_VECTORS];
            UNROLL for (int i = 0; i < n * accumulator_count; i++)
                total[i] = broadcast(i < n ? biases[c] : 0);
            if (accumulator_count > 1 && k + 2 * accumulator_count <= end) {
                for (; k + accumulator_count <= end; k += accumulator_count) {
                    UNROLL for (int i = 0; i < n * accumulator_count; i++) {
                        const float *source = in + get_entry(offsets, k + i / n) + i % n * LANES;
                        total[i] = multiply_add(total[i], broadcast(weights[k + i / n]),
                                                load_vector(source));
                    }
                }
                UNROLL for (int i = n; i < n * accumulator_count; i++) total[i % n] += total[i];
            }
            for (; k < end; k++) {
                const float *source = in + first + get_entry(offsets, k);
                const float_vector weight = broadcast(weights[k]);
                UNROLL for (int i = 0; i < n; i++)
                    total[i] = multiply_add(total[i], weight, load_vector(source + i * LANES));
            }
            float *target = scratch + out.start + c * out.plane_stride;
            UNROLL for (int i = 0; i < n; i++)
                store_vector(target + first + i * LANES,
                             mask_lanes(is_pixel[i], apply_activation(activation, total[i])));
            if (tile == tile_count - 1)
                for (int i = vector_count * LANES; i < out.plane_stride; i += LANES)
                    store_vector(target + i, broadcast(0));
        }
    }
}

/* Pools vertically into `buffer`, then horizontally. Padding repeats the edge pixel. */
KERNEL void max_pool(float *scratch, struct feature_map out, struct feature_map in,
                     struct index_table planes, struct window rows, struct window columns,
                     struct feature_map buffer) {
    const int last = (out.width - 1) * columns.stride - columns.padding + columns.size - 1;
    clear_planes(scratch, out, out.channels);
    for (int c = 0; c < out.channels; c++) {
        const float *source = scratch + in.start + get_entry(planes, c) * in.plane_stride;
        for (int y = 0; y < out.height; y++) {
            float *target = scratch + buffer.start + y * buffer.row_stride;
            const int top = y * rows.stride - rows.padding;
            for (int x = 0; x < in.width; x += LANES) {
                float_vector v =
                    load_vector(source + clamp_int32(top, 0, in.height - 1) * in.row_stride + x);
                UNROLL for (int i = 1; i < rows.size; i++) {
                    const int row = clamp_int32(top + i, 0, in.height - 1);
                    v = max_lanes(v, load_vector(source + row * in.row_stride + x));
                }
                store_vector(target + x, v);
            }
            for (int x = -columns.padding; x < 0; x++) target[x] = target[0];
            for (int x = in.width; x <= last; x++) target[x] = target[in.width - 1];
        }
        for (int y = 0; y < out.height; y++) {
            for (int x = 0; x < out.width; x += LANES) {
                source = scratch + buffer.start + y * buffer.row_stride + x * columns.stride -
                         columns.padding;
                float_vector v = load_strided(columns.stride, source);
                UNROLL for (int i = 1; i < columns.size; i++)
                    v = max_lanes(v, load_strided(columns.stride, source + i));
                store_vector(scratch + out.start + c * out.plane_stride + y * out.row_stride + x,
                             mask_lanes(get_lane_indices(x) < out.width, v));
            }
        }
    }
}

/* `rows` and `columns` hold the start and end index of each window. */
KERNEL void average_pool(float *scratch, struct feature_map out, struct feature_map in,
                         struct index_table planes, struct index_table rows,
                         struct index_table columns) {
    clear_planes(scratch, out, out.channels);
    for (int c = 0; c < out.channels; c++) {
        const float *source = scratch + in.start + get_entry(planes, c) * in.plane_stride;
        for (int y = 0; y < out.height; y++) {
            const size_t top = get_entry(rows, 2 * y), bottom = get_entry(rows, 2 * y + 1);
            for (int x = 0; x < out.width; x++) {
                const size_t left = get_entry(columns, 2 * x);
                const size_t right = get_entry(columns, 2 * x + 1);
                float total = 0;
                for (size_t i = top; i < bottom; i++) {
                    float row_total = 0; /* Independent row sums can be pipelined. */
                    for (size_t j = left; j < right; j++)
                        row_total += source[i * in.row_stride + j];
                    total += row_total;
                }
                scratch[out.start + c * out.plane_stride + y * out.row_stride + x] =
                    total * (1 / (float)((bottom - top) * (right - left)));
            }
        }
    }
}

/* A `gate` of one pixel scales its whole channel. */
KERNEL void multiply_maps(float *scratch, struct feature_map out, struct feature_map in,
                          struct index_table planes, struct feature_map gate,
                          struct index_table gate_planes) {
    clear_planes(scratch, out, 0);
    for (int c = 0; c < out.channels; c++) {
        const float *source = scratch + in.start + get_entry(planes, c) * in.plane_stride;
        const float *gate_values =
            scratch + gate.start + get_entry(gate_planes, c) * gate.plane_stride;
        for (int i = 0; i < out.plane_stride; i += LANES)
            store_vector(scratch + out.start + c * out.plane_stride + i,
                         load_vector(source + i) * (get_span(gate) == 1
                                                        ? broadcast(*gate_values)
                                                        : load_vector(gate_values + i)));
    }
}

KERNEL void copy_logits(const float *scratch, float *logits, struct feature_map in,
                        struct index_table planes) {
    for (int c = 0; c < in.channels; c++)
        logits[c] = scratch[in.start + get_entry(planes, c) * in.plane_stride];
}
