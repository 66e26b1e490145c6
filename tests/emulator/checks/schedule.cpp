// Checks the attention tile schedules for more blocks than the emulator can run. test_emulated.py
// runs it.
#include <cstdio>
#include <vector>

#include "gpu/attention/sm90/schedule.cuh"

namespace {

// Every tile comes once. Ordered additions also need a head's first tiles to come by rising rank,
// and its second ones by falling rank.
bool is_sound(tile_order order, int heads, int tiles, int blocks) {
    const tile_schedule schedule = plan_schedule(order, 1, 1, heads, tiles, blocks);
    std::vector<int> next_first(heads, 0), next_second(heads, tiles - 1);
    for (int unit = 0; unit < schedule.units; unit++) {
        schedule_cursor cursor = {};
        schedule_begin(&cursor);
        const int head = order == ORDER_RANKED ? place_ranked(unit, heads, tiles,
                                                              schedule.section_tiles, &cursor.rank)
                                               : place_paired(&schedule, unit, &cursor);
        if (head < 0 || head >= heads || cursor.rank != next_first[head]++) return false;
        if (cursor.second_rank >= 0 && cursor.second_rank != next_second[head]--) return false;
    }
    for (int head = 0; head < heads; head++)
        if (next_first[head] != next_second[head] + 1) return false;
    return true;
}

} // namespace

int main() {
    int failures = 0;
    for (const tile_order order : {ORDER_EVEN, ORDER_PAIRED, ORDER_RANKED})
        for (const int blocks : {7, 132})
            for (int heads = 0; heads <= 300; heads += 1 + heads / 4)
                for (int tiles = 0; tiles <= 300; tiles += 1 + tiles / 70) {
                    if (is_sound(order, heads, tiles, blocks)) continue;
                    std::printf("order %d, %d heads, %d tiles, %d blocks\n", order, heads, tiles,
                                blocks);
                    failures++;
                }
    std::printf("%d failures\n", failures);
    return failures > 0;
}
