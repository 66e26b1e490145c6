/* Runs a grid in a seeded random order.
 *
 * Each SM holds one block. A warp runs in rounds, in which every ready lane goes on to its
 * next collective, wait or yield. Warps and TMA have speeds that differ by orders of
 * magnitude and change now and then, so each of them is far ahead at times and far behind at
 * others.
 */
#include <algorithm>

#include "machine.h"

namespace emulator {

Machine machine;
Index thread_index, block_index, block_size, grid_size;

namespace {

Fiber host, scheduler;
int64_t blocks_started;
bool any_block_waited;

LaneSet lanes_left_in_round;
bool round_descends;
std::string *position_wanted;
Fiber *position_asker;

/* Goes on with the round's next lane, or with the scheduler. */
void pass_on(Fiber &from, Warp &warp) {
    if (!lanes_left_in_round) {
        machine.thread = nullptr;
        return from.switch_to(scheduler);
    }
    const int lane = round_descends ? 63 - __builtin_clzll(lanes_left_in_round)
                                    : __builtin_ctzll(lanes_left_in_round);
    lanes_left_in_round &= ~bit(lane);
    machine.thread = &warp.threads[lane];
    thread_index.x = warp.index * LANES + lane;
    from.switch_to(machine.thread->fiber);
}

void suspend(Thread &thread) {
    pass_on(thread.fiber, *thread.warp);
    while (position_wanted) {
        *position_wanted = position_of_caller();
        thread.fiber.switch_to(*position_asker);
    }
}

void run_thread() {
    ((void (*)(const void *))machine.launch.kernel)(machine.launch.args);
    Thread &thread = *machine.thread;
    Warp &warp = *thread.warp;
    if (!thread.chunks.empty()) fault("a thread exits without waiting for its copied chunks");
    warp.alive &= ~bit(thread.lane);
    warp.runnable |= warp.meeting & ~lanes_left_in_round; /* to see that this lane will not come */
    if (!warp.alive) {
        if (!warp.products.empty()) fault("a warp exits without waiting for its wgmma");
        warp.block->live_warps &= ~bit(warp.index);
        release_if_complete(*warp.block, warp.block->barriers[0]);
    }
    suspend(thread);
}

void draw_speeds(Block &block) {
    for (int warp = 0; warp < machine.warps; warp++)
        block.warps[warp].speed = 1u << 4 * random_below(4);
    /* At 0 a copy ends only when no warp can go on. */
    block.copy_speed = random_below(2) ? 0 : 1u << 4 * random_below(5);
}

void start_block(Block &block) {
    static_cast<BlockState &>(block) = {};
    block.index = blocks_started++;
    block.shared.reset(machine.launch.shared_bytes);
    for (int index = 0; index < machine.warps; index++) {
        Warp &warp = block.warps[index];
        const int lanes = std::min(LANES, machine.launch.threads - index * LANES);
        static_cast<WarpState &>(warp) = {};
        warp.block = &block;
        warp.index = index;
        warp.alive = warp.runnable = ALL_LANES >> (LANES - lanes);
        /* What ptxas gives a kernel that has an SM's 64 Ki registers to itself. */
        warp.registers = std::min(256, 65536 / (machine.warps * LANES) / 8 * 8);
        block.live_warps |= bit(index);
        for (const int lane : Members{warp.alive}) {
            Thread &thread = warp.threads[lane];
            thread.warp = &warp;
            thread.lane = lane;
            thread.products_started = thread.cluster_syncs = thread.store_groups = 0;
            thread.has_unawaited_stores = thread.has_uncommitted_stores = false;
            thread.chunks.clear();
            thread.fiber.restart(run_thread);
        }
    }
    draw_speeds(block);
}

void end_block(Block &block) {
    if (!block.loads.empty() || !block.awaited_chunks.empty())
        fault("the block exits while a load is on its way");
    for (const NamedBarrier &barrier : block.barriers)
        if (barrier.arrived)
            fault("the block exits with arrivals left at barrier %td", &barrier - block.barriers);
    for (int index = 0; index < machine.warps; index++) {
        const Warp &warp = block.warps[index], &leader = block.warps[index & -GROUP_WARPS];
        if (warp.product_history != leader.product_history || warp.registers != leader.registers)
            fault("warps %d and %d differ in their wgmma or setmaxnreg", leader.index, index);
        for (int lane = 0; lane < LANES && index * LANES + lane < machine.launch.threads; lane++)
            if (warp.threads[lane].has_unawaited_stores)
                fault("the block exits, but warp %d has not waited for its stores", index);
    }
    for (Store &store : machine.stores_to_land)
        if (store.owner && store.owner->warp->block == &block) store.owner = nullptr;
    block.shared.check_end();
}

LaneSet ready_lanes(const Warp &warp) {
    LaneSet ready = warp.runnable;
    for (const int lane : Members{warp.polling}) {
        const Thread &thread = warp.threads[lane];
        const bool holds = thread.condition->holds(thread.subject, thread.value);
        if (!warp.polls_differ) return holds ? ready | warp.polling : ready;
        if (holds) ready |= bit(lane);
    }
    return ready;
}

/* Runs one round of one warp, or ends one copy. False if the block can do neither. */
bool step(Block &block) {
    const bool has_copies =
        !block.loads.empty() || !block.awaited_chunks.empty() || !block.unread_stores.empty();
    LaneSet ready[MAX_WARPS], ready_warps = 0;
    unsigned total_speed = has_copies ? block.copy_speed : 0;
    for (const int index : Members{block.live_warps}) {
        ready[index] = ready_lanes(block.warps[index]);
        if (!ready[index]) continue;
        ready_warps |= bit(index);
        total_speed += block.warps[index].speed;
    }
    if (!ready_warps && !has_copies) return false;
    int ticket = (int)random_below(total_speed);
    for (const int index : Members{ready_warps}) {
        Warp &warp = block.warps[index];
        ticket -= (int)warp.speed;
        if (ticket >= 0) continue;
        lanes_left_in_round = ready[index];
        round_descends = random_below(2);
        warp.runnable = 0;
        warp.polling &= ~ready[index];
        pass_on(scheduler, warp);
        return true;
    }
    advance_copies(block);
    return true;
}

/* The blocks of a cluster start together, on SMs 2n and 2n + 1. */
bool start_blocks(size_t sm) {
    if (blocks_started == machine.launch.blocks) return false;
    if (machine.launch.cluster <= 1) return start_block(machine.sms[sm]), true;
    if ((sm | 1) == machine.sms.size()) return false;
    Block &first = machine.sms[sm & ~1], &second = machine.sms[sm | 1];
    if (first.live_warps || second.live_warps) return false;
    start_block(first);
    start_block(second);
    first.peer = &second;
    second.peer = &first;
    return true;
}

/* False if the SM has nothing that it can do. */
bool run_for_a_while(size_t sm) {
    Block &block = machine.sms[sm];
    if (!block.live_warps && !start_blocks(sm)) return false;
    machine.block = &block;
    block_index.x = block.index;
    block.shared.make_current();
    const unsigned most_steps = 8u << random_below(10);
    unsigned steps = 0;
    for (; steps < most_steps && block.live_warps && step(block); steps++) {
        if (random_below(512) == 0) draw_speeds(block);
        if (machine.stores_to_land.size() > random_below(4096)) land_a_store();
    }
    if (!block.live_warps) end_block(block);
    return steps > 0;
}

void run_blocks() {
    for (bool moved = true; moved;) {
        const size_t count = machine.sms.size(), first = random_below(count);
        moved = false;
        for (size_t i = 0; i < count && !moved; i++) moved = run_for_a_while((first + i) % count);
    }
    machine.block = nullptr;
    for (const Block &block : machine.sms)
        if (block.live_warps) report_deadlock();
    while (!machine.stores_to_land.empty()) land_a_store();
    if (machine.launch.pdl && !any_block_waited)
        fault("the kernel is launched with PDL, but never calls pdl_wait");
    scheduler.switch_to(host);
}

} // namespace

void run_grid(const gpu_launch &launch, int sms) {
    machine.launch = launch;
    machine.launch.pdl &= !IS_AMD;
    machine.warps = (launch.threads + LANES - 1) / LANES;
    machine.warpgroups_in_step = random_below(2);
    while (machine.sms.size() < (size_t)sms) machine.sms.emplace_back();
    for (Block &block : machine.sms) block.live_warps = 0;
    machine.stores_to_land.clear();
    machine.thread = nullptr;
    machine.failure.clear();
    grid_size = {(unsigned)launch.blocks, 1, 1};
    block_size = {(unsigned)launch.threads, 1, 1};
    blocks_started = 0;
    any_block_waited = false;
    scheduler.restart(run_blocks);
    host.switch_to(scheduler);
}

void abandon_launch() {
    static Fiber abandoned;
    abandoned.switch_to(host);
    __builtin_unreachable();
}

/* SplitMix64. A limit of 0 gives 0. */
unsigned random_below(size_t limit) {
    uint64_t x = machine.random_state += 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (x >> 32) * limit >> 32;
}

void yield() {
    Thread &thread = *machine.thread;
    thread.warp->runnable |= bit(thread.lane);
    suspend(thread);
}

void meet(const Collective &collective, LaneSet mask, void *operands) {
    Thread &thread = *machine.thread;
    Warp &warp = *thread.warp;
    if (!(mask & bit(thread.lane)))
        fault("%s has mask %08lx, without this lane", collective.name, (uint64_t)mask);
    thread.collective = &collective;
    thread.collective_mask = mask;
    thread.operands = operands;
    warp.meeting |= bit(thread.lane);
    do {
        const LaneSet lanes = mask & warp.alive;
        if (lanes != mask && !collective.ignores_exited_lanes)
            fault("%s needs lanes %08lx, which have exited", collective.name,
                  (uint64_t)(mask & ~lanes));
        bool complete = (warp.meeting & lanes) == lanes;
        for (const int lane : Members{complete ? lanes : 0})
            complete &= warp.threads[lane].collective == &collective &&
                        warp.threads[lane].collective_mask == mask;
        if (complete) {
            if (collective.action) collective.action(warp, lanes);
            warp.meeting &= ~lanes;
            warp.runnable |= lanes;
            lanes_left_in_round &= ~lanes;
        }
        suspend(thread);
    } while (warp.meeting & bit(thread.lane));
}

void wait_until(const Condition &condition, const void *subject, int value) {
    if (condition.holds(subject, value)) return;
    Thread &thread = *machine.thread;
    thread.condition = &condition;
    thread.subject = subject;
    thread.value = value;
    Warp &warp = *thread.warp;
    const Thread &first = warp.polling ? warp.threads[*Members{warp.polling}] : thread;
    warp.polls_differ =
        warp.polling && (warp.polls_differ || first.subject != subject || first.value != value);
    warp.polling |= bit(thread.lane);
    suspend(thread);
}

std::string position_of(Thread &waiting) {
    std::string position;
    Fiber asker;
    position_wanted = &position;
    position_asker = &asker;
    asker.switch_to(waiting.fiber);
    position_wanted = nullptr;
    position_asker = nullptr;
    return position;
}

void pdl_wait() { machine.block->did_pdl_wait = any_block_waited = true; }

void note_global_access() {
    if (machine.launch.pdl && !machine.block->did_pdl_wait)
        fault("global memory is used before pdl_wait");
}

} // namespace emulator
