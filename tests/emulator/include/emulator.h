/* What a kernel's thread can ask of the emulated GPU. A `uint32_t` address is in shared memory. */
#pragma once

#include <cstdint>
#include <initializer_list>

#include "turbofan.h"

namespace emulator {

#ifdef __HIPCC__
constexpr int LANES = 64;
using LaneSet = uint64_t;
#else
constexpr int LANES = 32;
using LaneSet = uint32_t;
#endif

constexpr LaneSet ALL_LANES = ~LaneSet{0};

struct Index {
    unsigned x, y, z;
};

extern Index thread_index, block_index, block_size, grid_size;

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

/* ---- scheduler.cpp and report.cpp ---- */

/* Lets other warps and TMA run. */
void yield();
void pdl_wait();
/* Faults if the kernel ahead might still be running. */
void note_global_access();
/* Ends the launch with an error, and prints where this thread is. */
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

/* ---- collectives.cpp ---- */

void sync_warp(LaneSet mask);
uint64_t shuffle(LaneSet mask, uint64_t value, int source_lane);
LaneSet ballot(LaneSet mask, bool flag);
bool elect();
void stmatrix(uint32_t row, const uint32_t *pairs, bool transposed);
void ldmatrix(uint32_t *pairs, uint32_t row, bool transposed);
uint32_t movmatrix(uint32_t pair);
void setmaxnreg(int count, bool more);

/* ---- barriers.cpp ---- */

/* __syncthreads, which returns how many threads had `flag`. */
int sync_block(bool flag);
void named_barrier(int id, int threads, bool waits);
void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier, int bytes);
void mbarrier_arrive_warp(uint32_t barrier);
void mbarrier_wait(uint32_t barrier, uint32_t parity);
void cluster_sync();
void mbarrier_arrive_cluster(int rank, uint32_t barrier);

/* ---- shared_memory.cpp ---- */

uint8_t *dynamic_shared_memory();
uint32_t shared_address(const void *pointer);
void fence_proxy_async();

/* ---- copies.cpp ---- */

void check_box(const void *map, std::initializer_list<int> corner);
void tma_load_box(uint32_t to, const void *map, std::initializer_list<int> corner, uint32_t barrier,
                  bool multicast = false);
void tma_store_box(const void *map, std::initializer_list<int> corner, uint32_t from, bool adds);
void st_async(int rank, uint32_t to, const void *words, uint32_t barrier);
void tma_load_1d(uint32_t to, const void *from, int bytes, uint32_t barrier);
void tma_copy_cluster(int rank, uint32_t to, uint32_t from, int bytes, uint32_t barrier);
void tma_reduce_add(float *to, uint32_t from, int count);
void tma_commit_group();
void tma_wait_group(int pending, bool landed);
void wait_for_counter(const int *counter, int value);
void wait_for_word(const unsigned *word);
/* Fills `size` bytes, of which it reads the first `bytes`. */
void cp_async(uint32_t to, uint32_t size, const void *from, int bytes);
void arrive_after_copies(uint32_t barrier);
void cp_async_wait_all();

/* ---- e4m3.cpp ---- */

/* To nearest even. It saturates, and keeps a NaN. */
uint8_t round_to_e4m3(float value);

/* ---- mma.cpp ---- */

void mma_sync(tfan_dtype dtype, float *d, const uint32_t *a, const uint32_t *b);

/* ---- wgmma.cpp ---- */

/* What all threads of a warpgroup must agree on. `a` and `b` are the low words of descriptors. */
struct ProductForm {
    tfan_dtype dtype;
    int width;
    uint32_t a, b;
    bool a_in_registers, a_transposed, b_transposed, add;
    bool e4m3; /* in place of `dtype` */
    bool a_is_e5m2;

#if __cplusplus >= 202002
    bool operator==(const ProductForm &) const = default;
#endif
};

void wgmma(const ProductForm &form, float *d, const uint32_t *a);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

} // namespace emulator
