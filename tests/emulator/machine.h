/* The emulated GPU's state. Its threads are fibers on one core, so nothing here needs a lock. */
#pragma once

#include <deque>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"

extern "C" {
#include "core/gpu/runtime.h"
}

namespace emulator {

constexpr bool IS_AMD = LANES == 64;
constexpr int MAX_WARPS = 1024 / LANES, GROUP_WARPS = 4, MAX_BOX_SIDE = 256;
/* The driver keeps the first KiB of shared memory. */
constexpr uint32_t SHARED_START = 1024, MAX_SHARED_BYTES = 227 << 10, LINE_BYTES = 128;

struct Block;
struct Warp;

/* Shared addresses. */
struct Span {
    uint32_t start, bytes;

    bool overlaps(Span other) const {
        return start < other.start + other.bytes && other.start < start + bytes;
    }
};

/* An instruction at which a warp's lanes meet. The last to come runs `action` for all of them. */
struct Collective {
    const char *name;
    void (*action)(Warp &warp, LaneSet lanes);
    bool ignores_exited_lanes = false;
};

/* Something that a thread polls. */
struct Condition {
    bool (*holds)(const void *subject, int value);
    std::string (*describe)(const void *subject, int value);
};

struct Chunk {
    Span to;
    const void *from;
    int bytes;
};

/* A thread's cp.async, and the mbarrier at which their end arrives. */
struct AwaitedChunks {
    std::vector<Chunk> chunks;
    uint32_t barrier;
};

struct Thread {
    Fiber fiber;
    Warp *warp;
    int lane;

    const Collective *collective;
    LaneSet collective_mask;
    void *operands;

    const Condition *condition;
    const void *subject;
    int value;

    int products_started;
    int cluster_syncs;
    int store_groups; /* committed so far */
    bool has_unawaited_stores, has_uncommitted_stores;
    std::vector<Chunk> chunks; /* of cp.async, on their way */
};

/* One warp's quarter of a wgmma. */
struct Product {
    ProductForm form;
    int group; /* how many commits came before it */
    bool computed;
    float *d[LANES];
    uint32_t a[LANES][4];
};

struct WarpState {
    /* Sets of lanes. Each living one is in one of the other three. */
    LaneSet alive, runnable, meeting, polling;
    bool polls_differ; /* the polling lanes may be waiting for different things */
    unsigned speed;
    int registers;
    int products_retired, groups_committed;
    uint64_t product_history; /* a hash of their forms */
    bool wgmma_fenced;
    std::deque<Product> products; /* not yet waited for */
};

struct Warp : WarpState {
    Block *block;
    int index;
    Thread threads[LANES];

    template <typename T> T &operands(int lane) { return *(T *)threads[lane].operands; }
};

struct NamedBarrier {
    uint32_t arrived; /* a set of warps */
    int threads;      /* 0 for all that have not exited */
    int generation, flags, last_flags;
};

/* What gpu_encode_tensor_map puts in place of a CUtensorMap. */
struct TensorMap : tensor_map_spec {
    static constexpr uint64_t TAG = 0x70616D20656C6974;
    uint64_t tag;

    uint32_t row_bytes() const { return box[0] * element_bytes; }
    uint64_t box_bytes() const {
        return std::accumulate(box, box + rank, (uint64_t)element_bytes, std::multiplies{});
    }
};

struct Box {
    const TensorMap *map;
    int corner[TENSOR_MAP_MAX_RANK];
};

/* An asynchronous write to shared memory: of a box if that has a map, else of the bytes at `from`,
 * which may be the peer's, else of `words`. */
struct Load {
    Span to;
    uint32_t barrier;
    const void *from;
    Box box;
    uint32_t words[4];
    bool is_from_peer;
};

/* A TMA store or reduction, which first reads shared memory and some time later lands: in a box if
 * that has a map, else at `to`. */
struct Store {
    Thread *owner; /* null once its block has exited */
    int group;
    Span from;
    float *to;
    Box box;
    bool adds;
    std::vector<uint8_t> bytes;
};

class SharedMemory {
  public:
    SharedMemory();
    SharedMemory(const SharedMemory &) = delete;
    SharedMemory &operator=(const SharedMemory &) = delete;
    ~SharedMemory();

    void reset(uint32_t dynamic_bytes);
    /* Moves this block's __shared__ variables to where the kernels look for them. */
    void make_current();
    void check_end() const;
    uint32_t address_of(const void *pointer) const;
    /* Faults unless the span lies in the block's memory and is aligned. */
    uint8_t *at(Span span, uint32_t alignment, const char *user) const;
    void poison(Span span, uint32_t alignment, const char *user) const;

    /* wgmma and TMA see a thread's write only after a proxy fence. */
    void mark_fenced(Span span, bool fenced);
    bool is_fenced(Span span) const;
    void fence() { fences++; }

    uint8_t *dynamic = nullptr;

  private:
    char *pages;
    uint32_t bytes = 0, variables_start = 0, fences = 0;
    std::vector<uint8_t> saved_variables;
    std::vector<uint32_t> fences_needed; /* by line */
};

struct BlockState {
    unsigned index, copy_speed;
    uint32_t live_warps;
    int spare_registers; /* for one lane */
    bool did_pdl_wait;
    NamedBarrier barriers[16];
    Block *peer; /* the other of its cluster */
    std::vector<Load> loads;
    std::deque<AwaitedChunks> awaited_chunks;
    std::vector<Store> unread_stores;
};

struct Block : BlockState {
    SharedMemory shared;
    Warp warps[MAX_WARPS];
};

struct Machine {
    gpu_launch launch;
    int warps;               /* in a block */
    bool warpgroups_in_step; /* PTX allows wgmma to wait for the other three warps, or not to */
    std::deque<Block> sms;
    std::vector<Store> stores_to_land;
    Block *block;
    Thread *thread; /* null while the scheduler or TMA runs */
    uint64_t random_state;
    std::string failure;
};

extern Machine machine;
extern std::map<const void *, int64_t> launches_by_kernel;

inline LaneSet bit(int index) { return LaneSet{1} << index; }

/* While it lives, the current block's peer is the current one. */
class InPeer {
    Block *own = machine.block;

  public:
    explicit InPeer(int rank) {
        if (!own->peer || !own->peer->live_warps) fault("the block has no living peer");
        if (rank != (int)(own->peer->index % 2))
            fault("the block's peer does not have rank %d", rank);
        machine.block = own->peer;
    }
    ~InPeer() { machine.block = own; }
};

/* The indices of a word's set bits, for a range loop. */
struct Members {
    LaneSet set;

    Members begin() const { return *this; }
    Members end() const { return {0}; }
    int operator*() const { return __builtin_ctzll(set); }
    void operator++() { set &= set - 1; }
    bool operator!=(Members other) const { return set != other.set; }
};

/* The swizzle that spans `bytes`: 0 for none, or 32, 64 or 128. */
inline uint32_t swizzled(uint32_t address, uint32_t bytes = LINE_BYTES) {
    return bytes ? address ^ (address >> 3 & (bytes - 16)) : address;
}

/* scheduler.cpp */
void run_grid(const gpu_launch &launch, int sms);
unsigned random_below(size_t limit);
void meet(const Collective &collective, LaneSet mask, void *operands);
void wait_until(const Condition &condition, const void *subject, int value);
std::string position_of(Thread &waiting);
[[noreturn]] void abandon_launch();

/* report.cpp */
__attribute__((format(printf, 1, 2))) std::string text(const char *format, ...);
std::string position_of_caller();
std::string kernel_name(const void *kernel);
[[noreturn]] void report_deadlock();

/* barriers.cpp */
void release_if_complete(Block &block, NamedBarrier &barrier);
void deliver_bytes(uint32_t barrier, uint32_t bytes);
void deliver_arrival(uint32_t barrier);

/* copies.cpp */
void advance_copies(Block &block);
void land_a_store();
void check_readable(Span span, const char *reader);

/* e4m3.cpp */
constexpr int E4M3_DEPTH = 32;
using Floats = float __attribute__((vector_size(32)));
void widen_e4m3(const uint8_t *from, int count, float *to);
void widen_e5m2(const uint8_t *from, int count, float *to);
/* Eight rows of one column of an FP8 product: `sums` plus the dot products of a's rows with b. */
Floats add_e4m3_products(Floats sums, const Floats a[E4M3_DEPTH], const float b[E4M3_DEPTH]);

/* wgmma.cpp */
void check_no_product_reads(Span span, const char *writer);

} // namespace emulator
