/* Written by lottery-search: $description.
 * Build it with -O3 and your processor's flag, such as -march=native, and link it with -lm.
 * With -DMODEL_MAIN, it is a program that labels the PPM images on its standard input. */

#include "$header"

#include <math.h>
#include <stdint.h>
#include <string.h>

#if MODEL_SCRATCH_BYTES != $scratch || MODEL_CLASSES != $classes
#error "The header is from another export."
#endif

const char *const model_classes[MODEL_CLASSES] = {
$names
};

static inline int32_t clamp_int32(int32_t x, int32_t low, int32_t high) {
    return x < low ? low : x > high ? high : x;
}

/* Converts a float from 0 to 1 to a byte. NaN becomes 0. */
static inline unsigned char round_to_byte(float x) {
    return x >= 1 ? 255 : x > 0 ? (unsigned char)(255 * x + 0.5f) : 0;
}

$prepare

$network

#ifdef MODEL_MAIN
$main
#endif
