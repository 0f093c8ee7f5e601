// The firmware for emulate-xeon. Bochs has already put an initramfs and an
// uncompressed kernel in RAM, so this only jumps to the kernel's PVH entry point,
// which saves emulating a BIOS, a boot loader and the decompressor.
// The script defines ENTRY, INITRD, INITRD_SIZE, RAM_MIB and CMDLINE.
#define ROM(label) (label - rom + 0xf0000)

	.code16
rom:	lgdtl %cs:gdtr - rom
	mov $1, %eax
	mov %eax, %cr0
	ljmpl $8, $ROM(flat)

	.code32
flat:	mov $16, %eax
	mov %eax, %ds
	mov %eax, %es
	mov %eax, %ss
	// Bochs hands out host memory in the order of first use, yet loads a RAM image
	// in one piece. Touching the blocks in order makes the two agree.
	mov $INITRD, %ebx
1:	mov (%ebx), %eax
	add $1 << 20, %ebx
	cmp $RAM_MIB << 20, %ebx
	jb 1b
	mov $ROM(start_info), %ebx
	mov $ENTRY, %eax
	jmp *%eax

	.balign 8
gdt:	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
gdtr:	.word gdtr - gdt - 1
	.long ROM(gdt)

// struct hvm_start_info, from Linux's include/xen/interface/hvm/start_info.h
start_info:
	.long 0x336ec578, 1, 0, 1 // magic, version, flags, modules
	.quad ROM(module), ROM(cmdline), 0, ROM(memory_map), 2
module:	.quad INITRD, INITRD_SIZE, 0, 0
memory_map: // start, size, 1 for RAM
	.quad 0, 640 << 10, 1
	.quad 1 << 20, (RAM_MIB - 1) << 20, 1
cmdline:
	.asciz CMDLINE

	.code16
	.org 0xfff0 // the reset vector
	ljmp $0xf000, $0
	.org 0x10000
