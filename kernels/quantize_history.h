/* The arithmetic of an amax history, in parts that one thread or many can take. */
#pragma once

#include <math.h>

#include "formats.h"

enum { HISTORY_ROWS = 3, GRADIENT_ROW = 2, LARGEST_PRIME_EXACT_IN_FP32 = 16777213 };

SHARED_FN float *history_row(const tfan_amax_history *history, int row) {
    return history->state + row * (1 + history->length);
}

/* What a prediction depends on, or one thread's share of that. */
typedef struct {
    int64_t diagonal_bits; /* the sum of the elements' fp32 bits, as signed integers */
    float amaxes[HISTORY_ROWS];
} history_summary;

/* The amaxes in every `step`th entry that counts, from entry `first` on. */
SHARED_FN history_summary summary_of_amaxes(const tfan_amax_predict_params *p, int first,
                                            int step) {
    history_summary summary = {0, {0, 0, 0}};
    for (int64_t age = first; age < (p->most_recent ? 1 : p->history.length); age += step)
        for (int row = 0; row < HISTORY_ROWS; row++)
            summary.amaxes[row] =
                fmaxf(summary.amaxes[row], history_row(&p->history, row)[1 + age]);
    return summary;
}

SHARED_FN void merge_summary(history_summary *into, const history_summary *other) {
    into->diagonal_bits += other->diagonal_bits;
    for (int row = 0; row < HISTORY_ROWS; row++)
        into->amaxes[row] = fmaxf(into->amaxes[row], other->amaxes[row]);
}

SHARED_FN bool is_same_step(const tfan_amax_history *history, float checksum) {
    return checksum == history_row(history, GRADIENT_ROW)[0];
}

SHARED_FN void write_prediction(const tfan_amax_predict_params *p, const history_summary *whole) {
    const float headroom = power_of_two((int)p->margin);
    if (p->gradient_amax) *p->gradient_amax = whole->amaxes[GRADIENT_ROW] * headroom;
    if (!p->in_force) return;
    const int64_t rest = whole->diagonal_bits % LARGEST_PRIME_EXACT_IN_FP32;
    const float checksum = (float)(rest < 0 ? rest + LARGEST_PRIME_EXACT_IN_FP32 : rest);
    for (int row = 0; row < GRADIENT_ROW; row++)
        p->in_force[row] = is_same_step(&p->history, checksum) ? history_row(&p->history, row)[0]
                                                               : whole->amaxes[row] * headroom;
    p->in_force[GRADIENT_ROW] = checksum;
}

/* The new value of state[index]. It depends on the old ones at index and index - 1 alone, so the
 * state can be rewritten in place from its end. */
SHARED_FN float recorded_entry(const tfan_amax_record_params *p, bool same_step, int64_t index) {
    const int row = (int)(index / (1 + p->history.length));
    const int64_t column = index % (1 + p->history.length);
    const float *old = p->history.state + index;
    const bool moves = row == GRADIENT_ROW || !same_step;
    if (column == 0) return p->in_force[row];
    if (column > 1) return moves ? old[-1] : old[0];
    const float seen = is_finite_f32(*p->seen[row]) ? *p->seen[row] : 0;
    return moves ? seen : fmaxf(seen, old[0]);
}
