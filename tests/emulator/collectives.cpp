/* Instructions that the lanes of a warp execute together. */
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

struct Shuffle {
    uint64_t value, result;
    int source;
};

void exchange_values(Warp &warp, LaneSet lanes) {
    for (const int lane : Members{lanes}) {
        Shuffle &own = warp.operands<Shuffle>(lane);
        if (!(lanes & bit(own.source)))
            fault("lane %d shuffles from lane %d, which is not in the mask", lane, own.source);
        own.result = warp.operands<Shuffle>(own.source).value;
    }
}

void count_votes(Warp &warp, LaneSet lanes) {
    LaneSet votes = 0;
    for (const int lane : Members{lanes}) votes |= warp.operands<LaneSet>(lane) << lane;
    for (const int lane : Members{lanes}) warp.operands<LaneSet>(lane) = votes;
}

/* Lane l has row l / 4, columns 2 * (l % 4) and the next, of each of four 8 x 8 matrices. It also
 * names the address of row l % 8 of matrix l / 8. */
struct Matrices {
    uint32_t pairs[4], row;
};

constexpr uint32_t ROW_BYTES = 16;

void store_rows(Warp &warp, LaneSet lanes) {
    for (const int lane : Members{lanes}) {
        const Span span = {warp.operands<Matrices>(lane).row, ROW_BYTES};
        auto *row = (uint32_t *)warp.block->shared.at(span, ROW_BYTES, "stmatrix");
        for (int i = 0; i < 4; i++)
            row[i] = warp.operands<Matrices>(lane % 8 * 4 + i).pairs[lane / 8];
        warp.block->shared.mark_fenced(span, false);
    }
}

void load_rows(Warp &warp, LaneSet lanes) {
    for (const int lane : Members{lanes}) {
        const Span span = {warp.operands<Matrices>(lane).row, ROW_BYTES};
        const auto *row = (const uint32_t *)warp.block->shared.at(span, ROW_BYTES, "ldmatrix");
        for (int i = 0; i < 4; i++)
            warp.operands<Matrices>(lane % 8 * 4 + i).pairs[lane / 8] = row[i];
    }
}

void transpose(Warp &warp, int matrix) {
    uint16_t elements[8][8];
    for (int lane = 0; lane < LANES; lane++)
        memcpy(&elements[lane / 4][lane % 4 * 2], &warp.operands<Matrices>(lane).pairs[matrix], 4);
    for (int lane = 0; lane < LANES; lane++)
        warp.operands<Matrices>(lane).pairs[matrix] =
            elements[lane % 4 * 2][lane / 4] | (uint32_t)elements[lane % 4 * 2 + 1][lane / 4] << 16;
}

void load_columns(Warp &warp, LaneSet lanes) {
    load_rows(warp, lanes);
    for (int matrix = 0; matrix < 4; matrix++) transpose(warp, matrix);
}

void store_columns(Warp &warp, LaneSet lanes) {
    for (int matrix = 0; matrix < 4; matrix++) transpose(warp, matrix);
    store_rows(warp, lanes);
}

constexpr Collective SYNC = {"__syncwarp", nullptr, true}, ELECT = {"elect", nullptr},
                     SHUFFLE = {"a shuffle", exchange_values}, VOTE = {"a vote", count_votes},
                     STORE_ROWS = {"stmatrix", store_rows}, LOAD_ROWS = {"ldmatrix", load_rows},
                     STORE_COLUMNS = {"stmatrix.trans", store_columns},
                     LOAD_COLUMNS = {"ldmatrix.trans", load_columns},
                     TRANSPOSE = {"movmatrix", [](Warp &warp, LaneSet) { transpose(warp, 0); }},
                     SET_REGISTERS = {"setmaxnreg", nullptr};

constexpr Condition REGISTERS_ARE_SPARE = {
    [](const void *block, int count) { return ((const Block *)block)->spare_registers >= count; },
    [](const void *block, int count) {
        return text("%d more registers at setmaxnreg; the block has %d to spare", count,
                    ((const Block *)block)->spare_registers);
    }};

} // namespace

void sync_warp(LaneSet mask) { meet(SYNC, mask, nullptr); }

uint64_t shuffle(LaneSet mask, uint64_t value, int source_lane) {
    Shuffle operands = {value, 0, source_lane};
    meet(SHUFFLE, mask, &operands);
    return operands.result;
}

LaneSet ballot(LaneSet mask, bool flag) {
    LaneSet votes = flag;
    meet(VOTE, mask, &votes);
    return votes;
}

bool elect() {
    meet(ELECT, ALL_LANES, nullptr);
    return machine.thread->lane == 0;
}

void stmatrix(uint32_t row, const uint32_t *pairs, bool transposed) {
    Matrices operands = {{pairs[0], pairs[1], pairs[2], pairs[3]}, row};
    meet(transposed ? STORE_COLUMNS : STORE_ROWS, ALL_LANES, &operands);
}

void ldmatrix(uint32_t *pairs, uint32_t row, bool transposed) {
    Matrices operands = {{}, row};
    meet(transposed ? LOAD_COLUMNS : LOAD_ROWS, ALL_LANES, &operands);
    memcpy(pairs, operands.pairs, sizeof operands.pairs);
}

uint32_t movmatrix(uint32_t pair) {
    Matrices operands = {{pair}, 0};
    meet(TRANSPOSE, ALL_LANES, &operands);
    return operands.pairs[0];
}

void setmaxnreg(int count, bool more) {
    Warp &warp = *machine.thread->warp;
    if (machine.thread->lane == 0) {
        const int added = count - warp.registers;
        if (count < 24 || count > 256 || count % 8 || (more ? added < 0 : added > 0))
            fault("setmaxnreg.%s cannot go from %d registers to %d", more ? "inc" : "dec",
                  warp.registers, count);
        wait_until(REGISTERS_ARE_SPARE, warp.block, added);
        warp.block->spare_registers -= added;
        warp.registers = count;
    }
    meet(SET_REGISTERS, ALL_LANES, nullptr);
}

} // namespace emulator
