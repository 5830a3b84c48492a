/* One read-only run of bytes, with the entry point first. A stub has no room for variables. */
SECTIONS {
    . = ADDRESS;
    .text : { KEEP(*(.text.entry)) *(.text .text.* .rodata .rodata.* .data.rel.ro* .got .got.*) }
    .data : { *(.data .data.* .bss .bss.*) }
    /DISCARD/ : { *(.eh_frame* .note.* .comment .debug*) }
}
ASSERT(SIZEOF(.data) == 0, "the shortcuts cannot have global variables")
