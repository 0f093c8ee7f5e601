// Every inline PTX instruction, each behind a small typed function.
//
// In the fragments, lane 4g + t holds a part of rows g and g + 8 of A and C, and of column g of B.
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__
// A structure that the host fills. `build.rs` makes its Rust twin from the fields, which come first.
#define ARGUMENTS struct

// Columns 2t and 2t + 1 of row g, then of row g + 8.
template <class T> struct FragmentC { T at[4]; };
// Bytes 4t to 4t + 3 of 16, in row g and in row g + 8.
struct FragmentA { uint32_t upper, lower; };

// Of a C fragment's four numbers, each half has one row and two columns.
DEVICE int fragment_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int fragment_column() { return threadIdx.x % 4 * 2; }

// Programmatic dependent launch (PDL) lets a launch start before the earlier ones have ended. Until
// a thread has waited for those, it may read only weights, and write only shared memory. The
// instructions are comments, which the host uncovers if it is to launch that way.
DEVICE void let_next_launch_start() { asm volatile("// sm_90: griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_earlier_launches() { asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory"); }

// The first thing that a kernel does, unless it has weights to ask for meanwhile.
DEVICE void await_inputs() {
    let_next_launch_start();
    wait_for_earlier_launches();
}

// 16 bytes that are read once, and so are the first to leave the caches.
DEVICE uint4 load_once(const void* address) {
    uint4 v;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
    return v;
}

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

// The same value, which the compiler cannot know: it computes nothing from it ahead of this point.
DEVICE int opaque(int value) {
    asm volatile("mov.b32 %0, %0;" : "+r"(value));
    return value;
}

// Nibble i of `selectors` picks byte i of the result from the eight of `low` and `high`. If the
// nibble's top bit is set, that byte's sign fills it. Unlike `__byte_perm`, this masks nothing first.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

DEVICE uint32_t shared_address(const void* pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Starts to copy 16 bytes into shared memory. sm_75 goes through a register.
DEVICE void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(shared_address(shared)), "l"(global) : "memory");
#else
    *shared = __ldg(global);
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes a group of the copies that this thread has started since the last group.
DEVICE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's `LATEST` groups of copies.
template <int LATEST> DEVICE void finish_copy_groups_but() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(LATEST) : "memory");
#endif
}

// Four B fragments. Lane 8i + g names the 16 bytes of column g in fragment i.
DEVICE void load_fragments(uint32_t (&b)[4], const void* shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(shared_address(shared)) : "memory");
}

// c += a b, on signed bytes, 16 deep.
DEVICE void mma_bytes(FragmentC<int>& c, FragmentA a, uint32_t b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(c.at[0]), "+r"(c.at[1]), "+r"(c.at[2]), "+r"(c.at[3])
                 : "r"(a.upper), "r"(a.lower), "r"(b));
#else
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c.at[0]), "+r"(c.at[1]) : "r"(a.upper), "r"(b));
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c.at[2]), "+r"(c.at[3]) : "r"(a.lower), "r"(b));
#endif
}

// The same, 32 deep.
DEVICE void mma_bytes(FragmentC<int>& c, FragmentA a0, FragmentA a1, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c.at[0]), "+r"(c.at[1]), "+r"(c.at[2]), "+r"(c.at[3])
                 : "r"(a0.upper), "r"(a0.lower), "r"(a1.upper), "r"(a1.lower), "r"(b0), "r"(b1));
#else
    mma_bytes(c, a0, b0);
    mma_bytes(c, a1, b1);
#endif
}

// c += a b, on halves, 16 deep. Each register holds two.
DEVICE void mma_halves(FragmentC<float>& c, FragmentA a0, FragmentA a1, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
                 : "r"(a0.upper), "r"(a0.lower), "r"(a1.upper), "r"(a1.lower), "r"(b0), "r"(b1));
#else
    auto eight_deep = [&](FragmentA a, uint32_t b) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
                     : "r"(a.upper), "r"(a.lower), "r"(b));
    };
    eight_deep(a0, b0);
    eight_deep(a1, b1);
#endif
}

#if __CUDA_ARCH__ >= 800
// The same on BF16.
DEVICE void mma_bf16(FragmentC<float>& c, FragmentA a0, FragmentA a1, uint32_t b0, uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
                 : "r"(a0.upper), "r"(a0.lower), "r"(a1.upper), "r"(a1.lower), "r"(b0), "r"(b1));
}

DEVICE uint16_t to_bf16(float value) {
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// (a - b) c, on two halves at once. Each step is rounded.
DEVICE uint32_t scaled_differences(uint32_t a, uint32_t b, uint32_t c) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(c));
    return a;
}

// The half in the low 16 bits.
DEVICE float from_half(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
}

DEVICE uint16_t to_half(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
