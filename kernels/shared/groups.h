/* Where a group's rows are, and its bands. Every kernel asks here, so bad offsets stay in bounds.
 */
#pragma once

#include "common.h"
#include "turbofan/groups.h"

typedef struct {
    int first, count;
} row_span;

/* Of a matrix with `rows`. Group number groups->count stands for the rows after the last. */
SHARED_FN row_span rows_of_group(const tfan_groups *groups, int rows, int group) {
    const int32_t *offsets = groups->offsets;
    const int start = offsets ? offsets[group] : group * rows;
    const int stop = offsets && group < groups->count ? offsets[group + 1] : rows;
    const int first = start < 0 ? 0 : start < rows ? start : rows;
    const row_span span = {first, stop < first ? 0 : (stop < rows ? stop : rows) - first};
    return span;
}

SHARED_FN int first_band(row_span rows, int group) { return rows.first / TFAN_BAND_ROWS + group; }

SHARED_FN int64_t band_count(int64_t rows, int64_t groups) {
    return rows / TFAN_BAND_ROWS + groups;
}

/* The last of the first `count` groups that starts at or before `band`. */
SHARED_FN int group_at_band(const tfan_groups *groups, int count, int rows, int64_t band) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (first_band(rows_of_group(groups, rows, middle), middle) <= band)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Of a plain copy, or either copy of a stack. */
SHARED_FN int64_t fp8_row_bytes(int64_t cols) { return round_up(cols, 16); }
