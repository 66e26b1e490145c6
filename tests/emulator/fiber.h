/* User-level threads: one for each thread of the GPU, all on the caller's core. */
#pragma once

#include <cstddef>

#if !defined(__x86_64__) && !defined(PORTABLE_FIBERS)
#define PORTABLE_FIBERS
#endif

#ifdef PORTABLE_FIBERS
#include <ucontext.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes)
#endif

namespace emulator {

class Fiber {
  public:
    Fiber() = default;
    Fiber(const Fiber &) = delete;
    Fiber &operator=(const Fiber &) = delete;
    ~Fiber();

    /* The next switch to this fiber calls `entry`, which must not return. */
    void restart(void (*entry)());
    /* Saves the running code's state in this fiber, and goes on with `next`. */
    void switch_to(Fiber &next);

  private:
#ifdef PORTABLE_FIBERS
    ucontext_t context;
#else
    void *context = nullptr;
#endif
    char *stack = nullptr;
    size_t stack_bytes = 0;
};

/* Zeroed pages between two that fault. */
char *map_guarded(size_t bytes);
void unmap_guarded(char *memory, size_t bytes);

} // namespace emulator
