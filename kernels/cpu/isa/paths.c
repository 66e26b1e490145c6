/* For syscall(). NOLINTNEXTLINE(bugprone-reserved-identifier) */
#define _DEFAULT_SOURCE

#include "paths.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef X86_PATHS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* The registers that the operating system saves when it switches threads. */
enum { YMM_STATE = 0x6, ZMM_STATE = 0xE0, TILE_STATE = 0x60000 };

static uint32_t saved_state(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

/* Linux lets a process use the tile registers only after it has asked. */
static bool tiles_are_granted(void) {
    const long request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

static path_number detect_path(void) {
    const uint32_t amx_bf16_and_tiles = 1u << 22 | 1u << 24, avx512_bf16 = 1u << 5;
    struct {
        uint32_t a, b, c, d;
    } basic = {0}, extended = {0}, newer = {0};
    __get_cpuid(1, &basic.a, &basic.b, &basic.c, &basic.d);
    __get_cpuid_count(7, 0, &extended.a, &extended.b, &extended.c, &extended.d);
    if (extended.a >= 1) __get_cpuid_count(7, 1, &newer.a, &newer.b, &newer.c, &newer.d);

    if (!has_all(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(extended.b, bit_AVX2) || !has_all(saved_state(), YMM_STATE))
        return PORTABLE;
    if (!has_all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) ||
        !has_all(saved_state(), ZMM_STATE))
        return AVX2;
    if (!has_all(newer.a, avx512_bf16)) return AVX512;
    if (!has_all(extended.d, amx_bf16_and_tiles) || !has_all(saved_state(), TILE_STATE) ||
        !tiles_are_granted())
        return AVX512_BF16;
    return AMX;
}

static bool is_intels(void) {
    uint32_t highest, vendor[3] = {0};
    __get_cpuid(0, &highest, &vendor[0], &vendor[1], &vendor[2]);
    return vendor[0] == signature_INTEL_ebx;
}
#else
static bool is_intels(void) { return false; }
static path_number detect_path(void) { return PORTABLE; }
#endif

static const cpu_path paths[PATH_COUNT] = {
    [PORTABLE] = {&portable_kernels, NULL},
#ifdef X86_PATHS
    [AVX2] = {&avx2_kernels, NULL},
    [AVX512] = {&avx512_kernels, NULL},
    [AVX512_BF16] = {&avx512_kernels, &avx512_bf16_kernels},
    [AMX] = {&avx512_kernels, &amx_kernels},
#endif
};

const char *path_name(path_number number) {
    static const char *const names[] = {"portable", "avx2", "avx512", "avx512_bf16", "amx"};
    return names[number];
}

/* Remembered, since a virtual machine takes microseconds over each cpuid. */
path_number best_path(void) {
    static atomic_int best = PATH_COUNT;
    if (best == PATH_COUNT) best = detect_path();
    return (path_number)best;
}

/* Intel's dot products of bf16 pairs are slower than its fp32 products. */
static path_number default_path(void) {
    static atomic_int chosen = PATH_COUNT;
    if (chosen == PATH_COUNT)
        chosen = best_path() == AVX512_BF16 && is_intels() ? AVX512 : best_path();
    return (path_number)chosen;
}

path_number named_path(const char *name) {
    if (!name || !*name) return default_path();
    path_number number = PORTABLE;
    while (number < PATH_COUNT && strcmp(name, path_name(number)) != 0) number++;
    return number;
}

path_number chosen_number(void) {
    /* Another thread may have changed the variable since the check. */
    return (path_number)min_i64(named_path(getenv(PATH_VARIABLE)), best_path());
}

cpu_path chosen_path(void) { return paths[chosen_number()]; }
