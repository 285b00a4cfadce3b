/* Firmware for qemu's MPS2 AN386 board. It runs model_predict_rgb on each image, and prints in
 * hexadecimal the instruction count, the stack depth in bytes and the bits of each logit. */

#include <stdint.h>
#include <string.h>

#include "model.h"

#define FPU_ACCESS (*(volatile uint32_t *)0xE000ED88)
#define RESET_CONTROL (*(volatile uint32_t *)0xE000ED0C)
#define TIMER ((volatile uint32_t *)0x40000000)
#define UART ((volatile uint32_t *)0x40004000)

enum {
    IMAGE_BYTES = 3 * MODEL_HEIGHT * MODEL_WIDTH,
    INSTRUCTIONS_PER_TICK = 40, /* The timer runs at 25 MHz, and an instruction takes 1 ns. */
    WATCHED_STACK_WORDS = 4096,
    STACK_MARKER = 0x5AC3A53C,
};

extern const unsigned char images[], images_end[];
__asm__(".pushsection .images, \"a\"\nimages: .incbin \"images.bin\"\nimages_end:\n.popsection");

static unsigned char scratch[MODEL_SCRATCH_BYTES];
static float logits[MODEL_CLASSES];

static void print_word(uint32_t word) {
    for (int shift = 28; shift >= 0; shift -= 4) UART[0] = "0123456789abcdef"[word >> shift & 15];
}

static void stop_board(void) {
    for (;;) RESET_CONTROL = 0x05FA0004;
}

static __attribute__((noinline)) void measure_image(const unsigned char *image) {
    volatile uint32_t *stack;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    memset(scratch, 0xA5, sizeof scratch);
    int depth = WATCHED_STACK_WORDS;
    for (int i = 1; i <= depth; i++) stack[-i] = STACK_MARKER;
    const uint32_t start = TIMER[1];
    model_predict_rgb(image, logits, scratch);
    const uint32_t ticks = start - TIMER[1];
    while (stack[-depth] == STACK_MARKER) depth--;
    print_word(ticks * INSTRUCTIONS_PER_TICK);
    print_word(4 * depth);
    for (int c = 0; c < MODEL_CLASSES; c++) {
        uint32_t bits;
        memcpy(&bits, &logits[c], 4);
        print_word(bits);
    }
}

void start_board(void) {
    FPU_ACCESS = 0xF00000;
    UART[4] = 16, UART[2] = 1;
    TIMER[2] = UINT32_MAX, TIMER[0] = 1;
    for (const unsigned char *image = images; image < images_end; image += IMAGE_BYTES)
        measure_image(image);
    stop_board();
}

/* The initial stack pointer, and the handlers of a reset, an NMI and a fault. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack_top;
    void (*handlers[3])(void);
} vectors = {0x20400000, {start_board, stop_board, stop_board}};
