/* The memory of an STM32F411RE. The last 1 KiB of its RAM is the stack. */
MEMORY { flash : ORIGIN = 0x08000000, LENGTH = 512K  ram : ORIGIN = 0x20000000, LENGTH = 127K }
ENTRY(start_firmware)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text* .rodata*) } > flash
    .bss : { *(.bss*) } > ram
}
