/* Firmware for a NUCLEO-F411RE, with a network that was exported as model.c. It reads images as
 * RGB bytes from the USB serial port at 115200 baud, and answers each with the class name. */
#include <stdint.h>
#include "model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define USART_STATUS REGISTER(0x40004400)
#define USART_DATA REGISTER(0x40004404)

static unsigned char image[3 * MODEL_HEIGHT * MODEL_WIDTH], scratch[MODEL_SCRATCH_BYTES];

static void write_text(const char *text) {
    for (; *text; text++) {
        while (!(USART_STATUS & 1 << 7)) {}
        USART_DATA = (unsigned char)*text;
    }
}

static void classify_image(void) {
    float logits[MODEL_CLASSES];
    model_predict_rgb(image, logits, scratch);
    int best_index = 0;
    for (int i = 1; i < MODEL_CLASSES; i++) best_index = logits[i] > logits[best_index] ? i : best_index;
    write_text(model_classes[best_index]);
    write_text("\n");
}

void start_firmware(void) {
    REGISTER(0x40023830) |= 1;       /* The clock of port A. */
    REGISTER(0x40023840) |= 1 << 17; /* The clock of USART2. */
    REGISTER(0x40020000) |= 0xA0;    /* PA2 and PA3 have an alternate function, */
    REGISTER(0x40020020) |= 0x7700;  /* which is USART2. */
    REGISTER(0x40004408) = 16000000 / 115200;
    REGISTER(0x4000440C) = 0x200C; /* Enable the USART, its transmitter and its receiver. */
    write_text("ready\n");
    for (;;) {
        for (uint32_t i = 0; i < sizeof image; i++) {
            while (!(USART_STATUS & 1 << 5)) {}
            image[i] = (unsigned char)USART_DATA;
        }
        classify_image();
    }
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t stack_top;
    void (*reset)(void);
} vectors = {0x20020000, start_firmware};
