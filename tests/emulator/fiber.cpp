#include "fiber.h"

#include <cstdio>
#include <cstdlib>
#include <sys/mman.h>

namespace emulator {

constexpr size_t GUARD_BYTES = 256 << 10, STACK_BYTES = 128 << 10;

char *map_guarded(size_t bytes) {
    void *all = mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (all == MAP_FAILED || mprotect((char *)all + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE)) {
        perror("the GPU emulator cannot map memory; try fewer SMs");
        abort();
    }
    return (char *)all + GUARD_BYTES;
}

void unmap_guarded(char *memory, size_t bytes) {
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    munmap(memory - GUARD_BYTES, bytes + 2 * GUARD_BYTES);
}

Fiber::~Fiber() {
    if (stack) unmap_guarded(stack, STACK_BYTES);
}

#ifndef PORTABLE_FIBERS
/* Pushes the registers that the System V ABI preserves across calls, and pops the other stack's. */
extern "C" void switch_stacks(void **save, void *next);
asm(R"(
    .pushsection .text
    .type switch_stacks, @function
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");
#endif

void Fiber::restart(void (*entry)()) {
    if (!stack) {
        /* Stacks start at different places in their pages, or all would share a few cache sets. */
        static size_t made;
        stack = map_guarded(STACK_BYTES);
        stack_bytes = STACK_BYTES - made++ * 13 % 64 * 64;
    }
    /* The last run left its outermost frames, or all of them after a fault. */
    ASAN_UNPOISON_MEMORY_REGION(stack, stack_bytes);
#ifdef PORTABLE_FIBERS
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = stack_bytes};
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
#else
    void **top = (void **)(stack + stack_bytes);
    top[-1] = nullptr; /* entry's return address, which ends backtraces */
    top[-2] = (void *)entry;
    context = (void *)(top - 8);
#endif
}

void Fiber::switch_to(Fiber &next) {
#ifdef PORTABLE_FIBERS
    swapcontext(&context, &next.context);
#else
    switch_stacks(&context, next.context);
#endif
}

} // namespace emulator
