/* A Cortex-M starts from its vector table, with the floating-point unit off. */
#include <stdint.h>

void _start(void);

static void boot(void) { *(volatile uint32_t *)0xE000ED88 |= 0xF << 20, _start(); }

__attribute__((section(".vectors"), used)) static const struct {
    uintptr_t stack;
    void (*boot)(void);
} vectors = {0x20010000, boot};
