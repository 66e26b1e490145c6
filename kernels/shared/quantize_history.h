/* The arithmetic of an amax history and its log, in parts that one thread or many can take. */
#pragma once

#include <math.h>

#include "formats.h"
#include "philox.h"

enum { X_ROW, WEIGHT_ROW, GRADIENT_ROW, HISTORY_ROWS };
/* Values of state[2][0]. */
enum { AFTER_ONE_BACKWARD = -1, AFTER_MORE_BACKWARDS = -2 };
enum {
    KEY_SAMPLES = 256,
    EDGE_ROWS = 16,
    LOG_SLOTS = 256,
    NO_SLOT = -1,
    /* A forward whose backward never comes looks like one in flight. These bound how many forwards
     * take a prediction that no backward has renewed, and how many share an entry that no recompute
     * can ask for. */
    FORWARDS_ON_ONE_PREDICTION = 4,
    FORWARDS_ON_ONE_ENTRY = 16,
    FORWARDS_IN_ONE_CHECKPOINT = 1024,
    /* A step that nothing ends must still forget its largest amax. */
    BACKWARDS_IN_ONE_ENTRY = 16,
    BACKWARDS_IF_CALLER_ENDS_STEPS = 1024,
    /* Beyond this factor, a scale that is too large is dropped without waiting for that. */
    LARGEST_OVERESTIMATE = 64,
};

/* The counters may wrap. */
typedef struct {
    uint64_t key; /* of x and the weight; 0 in an empty slot */
    /* The numbers of its forwards and their recomputes. `until` is 0 while it is the key's newest.
     */
    uint64_t from, until;
    float amaxes[GRADIENT_ROW];
    uint32_t forward, step;     /* that wrote this; a backward may renew the former */
    uint32_t latest;            /* forward that took it */
    uint32_t in_flight;         /* forwards of these operands that have had no backward */
    uint32_t checkpointed : 30; /* those of them that a recompute may follow */
    /* Of a recompute whose backward is still to come. */
    uint32_t is_recomputed : 1, keeps_graph : 1;
} log_entry;

typedef struct {
    uint32_t forwards, steps, next_slot;
    uint32_t forwards_since_backward, backwards_in_entry;
    uint32_t caller_ends_steps;
    bool lacks_numbers; /* a checkpoint has come with none */
    bool has_stopped;   /* predicting */
    /* Counts the forwards that found every slot in flight. They take their own amaxes, as a
     * recompute does that finds no entry. */
    log_entry overflow;
    log_entry entries[LOG_SLOTS]; /* a ring */
} amax_log;

SHARED_FN float *history_row(const tfan_amax_history *history, int row) {
    return history->state + row * (1 + history->length);
}

SHARED_FN bool step_has_ended(const tfan_amax_history *history) {
    return history_row(history, GRADIENT_ROW)[0] >= 0;
}

/* ---- Predicting ---- */

/* What a prediction depends on, or one thread's share of that. */
typedef struct {
    uint64_t hash; /* a sum over the samples of x and the weight */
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
    into->hash += other->hash;
    for (int row = 0; row < HISTORY_ROWS; row++)
        into->amaxes[row] = fmaxf(into->amaxes[row], other->amaxes[row]);
}

SHARED_FN bool uses_log(const tfan_amax_predict_params *p) { return p->in_force && p->history.log; }

SHARED_FN bool has_samples(const tfan_amax_predict_params *p, int row) {
    return uses_log(p) && p->operands[row].rows > 0 && p->operands[row].cols > 0;
}

SHARED_FN uint64_t mixed(uint64_t value, int sample) {
    const random_words x = philox(value, (uint32_t)sample, 0);
    return (uint64_t)x.word[0] << 32 | x.word[1];
}

/* Scattered, so that no period hides them all, and some in the first and last rows, where a short
 * sequence lies in its padding. They do not depend on the strides. */
SHARED_FN const void *sample_of(const tfan_amax_predict_params *p, int row, int sample) {
    const tfan_amax_operand *t = &p->operands[row];
    const int64_t near_edge = sample % EDGE_ROWS % t->rows;
    const int64_t i = sample < EDGE_ROWS       ? near_edge
                      : sample < 2 * EDGE_ROWS ? t->rows - 1 - near_edge
                                               : (int64_t)(mixed(0, sample) % (uint64_t)t->rows);
    const int64_t j = (int64_t)(mixed(1, sample) % (uint64_t)t->cols);
    return element_at(t->data, t->dtype, i * t->row_stride + j * t->col_stride);
}

SHARED_FN void add_sample(history_summary *into, int row, int sample, float value) {
    into->hash += mixed(f32_bits(value), row * KEY_SAMPLES + sample);
}

SHARED_FN uint64_t key_of(const tfan_amax_predict_params *p, const history_summary *whole) {
    return (whole->hash + mixed((uint64_t)p->operands[X_ROW].rows, 2 * KEY_SAMPLES)) | 1;
}

/* The slot that fits best is the call's: the last of its key to begin by its number, or else the
 * newest. 0 is no fit. */
SHARED_FN uint64_t fit_of_slot(const tfan_amax_predict_params *p, uint64_t key, int slot) {
    if (!uses_log(p)) return 0;
    const log_entry *entry = &((const amax_log *)p->history.log)->entries[slot];
    const bool has_begun = entry->from <= p->number;
    if (entry->key != key || (entry->until && !(has_begun && p->number < entry->until))) return 0;
    return (has_begun ? entry->from + 2 : 1) * LOG_SLOTS + (uint64_t)slot;
}

SHARED_FN int slot_of_fit(uint64_t fit) { return fit ? (int)(fit % LOG_SLOTS) : NO_SLOT; }

SHARED_FN float predicted_amax(const tfan_amax_predict_params *p, const history_summary *whole,
                               int row) {
    const float floor = history_row(&p->history, row)[0];
    const bool has_floor =
        row != GRADIENT_ROW && (!step_has_ended(&p->history) || !is_finite_f32(floor));
    return fmaxf(whole->amaxes[row], has_floor ? floor : 0) * power_of_two((int)p->margin);
}

/* Where a forward falls among its layer's. */
typedef struct {
    uint32_t forward, step;
    bool follows_end; /* of a step, by the caller */
} log_position;

/* A forward of an earlier step was dropped. A step that the caller has not ended shows only in its
 * first backward, which may come between two of its forwards. */
SHARED_FN bool is_in_flight(const log_entry *entry, const log_position *now) {
    return entry->in_flight > 0 && now->step - entry->step <= (now->follows_end ? 0u : 1u);
}

SHARED_FN bool awaits_recompute(const log_entry *entry) {
    return entry->in_flight > 0 && entry->checkpointed > 0;
}

/* Numbers tell recomputes apart only between checkpoints. None spans a backward or a step's end. */
SHARED_FN bool can_tell_apart(const tfan_amax_predict_params *p, const log_entry *entry,
                              const log_position *now) {
    const amax_log *log = (const amax_log *)p->history.log;
    return p->number && !log->lacks_numbers &&
           (now->forward - entry->latest >= log->forwards_since_backward ||
            now->step != entry->step || now->forward - entry->forward > FORWARDS_IN_ONE_CHECKPOINT);
}

/* Forwards of the same operands that are in flight together share an entry for a while, and for as
 * long as their recomputes could be confused. */
SHARED_FN bool can_share(const tfan_amax_predict_params *p, const log_entry *entry,
                         const log_position *now) {
    if (awaits_recompute(entry) && !can_tell_apart(p, entry, now)) return true;
    /* Or the backwards that renew the entry would carry it from each step into the next. */
    if (((const amax_log *)p->history.log)->caller_ends_steps && now->step != entry->step)
        return false;
    return is_in_flight(entry, now) && now->forward - entry->forward <= FORWARDS_ON_ONE_ENTRY;
}

SHARED_FN log_entry *entry_at(amax_log *log, int slot) {
    return slot == NO_SLOT ? &log->overflow : &log->entries[slot];
}

/* It stays for the recomputes of earlier forwards. A replayed graph repeats its numbers. */
SHARED_FN void retire(log_entry *entry, uint64_t number) {
    if (awaits_recompute(entry) && entry->from < number)
        entry->until = number;
    else
        entry->key = entry->in_flight = 0;
}

/* A step's end may be another model's, so checkpoints of earlier steps go last, oldest first. */
SHARED_FN int take_free_slot(amax_log *log, const log_position *now) {
    int oldest = NO_SLOT;
    uint32_t longest_wait = 0;
    for (int tried = 0; tried < LOG_SLOTS; tried++) {
        const int slot = (int)(log->next_slot++ % LOG_SLOTS);
        const log_entry *entry = &log->entries[slot];
        if (is_in_flight(entry, now)) continue;
        if (!awaits_recompute(entry)) return slot;
        const uint32_t wait = now->forward - entry->latest;
        if (wait >= longest_wait) oldest = slot, longest_wait = wait;
    }
    return oldest;
}

/* While a forward that overflowed is in flight, any new key may be its own, and gets its amaxes. */
SHARED_FN log_entry new_entry(const tfan_amax_predict_params *p, const history_summary *whole,
                              const log_position *now) {
    const amax_log *log = (const amax_log *)p->history.log;
    const bool predicts = !log->has_stopped && !is_in_flight(&log->overflow, now);
    log_entry entry = {key_of(p, whole),
                       p->number,
                       0,
                       {INFINITY, INFINITY},
                       now->forward,
                       now->step,
                       0,
                       0,
                       0,
                       0,
                       0};
    for (int row = 0; predicts && row < GRADIENT_ROW; row++)
        entry.amaxes[row] = predicted_amax(p, whole, row);
    return entry;
}

/* `slot` is the one that fits it already. Returns the forward's own. */
SHARED_FN int log_forward(const tfan_amax_predict_params *p, const history_summary *whole,
                          int slot) {
    amax_log *log = (amax_log *)p->history.log;
    if (++log->forwards_since_backward > FORWARDS_ON_ONE_PREDICTION)
        for (int row = 0; row < GRADIENT_ROW; row++) history_row(&p->history, row)[0] = INFINITY;

    const bool has_ended = step_has_ended(&p->history);
    const log_position now = {++log->forwards, log->steps + has_ended, has_ended};
    if (slot == NO_SLOT || !can_share(p, &log->entries[slot], &now)) {
        if (slot != NO_SLOT) retire(&log->entries[slot], p->number);
        slot = take_free_slot(log, &now);
        if (slot != NO_SLOT) {
            log->entries[slot] = new_entry(p, whole, &now);
        } else {
            if (!is_in_flight(&log->overflow, &now)) log->overflow.in_flight = 0;
            log->overflow.step = now.step;
        }
    }
    log_entry *entry = entry_at(log, slot);
    entry->in_flight++;
    entry->latest = now.forward;
    if (p->is_checkpointed) entry->checkpointed++, entry->step = now.step;
    if (p->is_checkpointed && p->number < entry->from) entry->from = p->number;
    return slot;
}

/* For one thread. `slot` is the one that fits best, or NO_SLOT. */
SHARED_FN void write_prediction(const tfan_amax_predict_params *p, const history_summary *whole,
                                int slot) {
    if (p->gradient_amax) *p->gradient_amax = predicted_amax(p, whole, GRADIENT_ROW);
    if (!p->in_force) return;
    if (uses_log(p) && !p->number && (p->is_checkpointed || p->is_recompute))
        ((amax_log *)p->history.log)->lacks_numbers = true;
    if (uses_log(p) && p->stops_predicting) ((amax_log *)p->history.log)->has_stopped = true;
    if (uses_log(p) && p->is_recompute) {
        log_entry *entry = entry_at((amax_log *)p->history.log, slot);
        entry->is_recomputed = true, entry->keeps_graph = p->keeps_graph;
    }
    if (uses_log(p) && !p->is_recompute) slot = log_forward(p, whole, slot);
    for (int row = 0; row < GRADIENT_ROW; row++)
        p->in_force[row] = !uses_log(p) ? predicted_amax(p, whole, row)
                           : slot == NO_SLOT
                               ? INFINITY
                               : ((amax_log *)p->history.log)->entries[slot].amaxes[row];
    p->in_force[GRADIENT_ROW] = (float)slot;
}

/* ---- Recording ---- */

/* What a record takes from the state before any of it is rewritten. */
typedef struct {
    bool starts_step, caller_ended_step, adds_entry;
    float first_column[HISTORY_ROWS];
} record_plan;

SHARED_FN float seen_amax(const tfan_amax_record_params *p, int row) {
    return is_finite_f32(*p->seen[row]) ? *p->seen[row] : 0;
}

SHARED_FN bool was_overestimated(const tfan_amax_record_params *p, int row) {
    const float used = p->in_force[row], seen = seen_amax(p, row);
    const float enough = seen * power_of_two((int)p->margin) * LARGEST_OVERESTIMATE;
    return seen > 0 && is_finite_f32(used) && used > enough;
}

SHARED_FN float next_floor(const tfan_amax_record_params *p, bool adds_entry, int row) {
    const float *old = history_row(&p->history, row);
    if (adds_entry) {
        /* After a step of one backward, the next forward is taken to be in another step. */
        const bool was_whole = history_row(&p->history, GRADIENT_ROW)[0] == AFTER_ONE_BACKWARD;
        return was_whole ? 0 : old[p->most_recent ? 1 : p->history.length];
    }
    return was_overestimated(p, row) ? INFINITY : old[0];
}

SHARED_FN bool entry_is_full(const amax_log *log) {
    return log &&
           log->backwards_in_entry >=
               (log->caller_ends_steps ? BACKWARDS_IF_CALLER_ENDS_STEPS : BACKWARDS_IN_ONE_ENTRY);
}

SHARED_FN record_plan plan_record(const tfan_amax_record_params *p) {
    const float weight_amax = history_row(&p->history, WEIGHT_ROW)[1];
    const bool has_ended = step_has_ended(&p->history); /* as has a new history's */
    const bool starts = has_ended || seen_amax(p, WEIGHT_ROW) != weight_amax;
    const bool adds = starts || entry_is_full((const amax_log *)p->history.log);
    const record_plan plan = {starts,
                              has_ended && weight_amax > 0,
                              adds,
                              {next_floor(p, adds, X_ROW), next_floor(p, adds, WEIGHT_ROW),
                               (float)(starts ? AFTER_ONE_BACKWARD : AFTER_MORE_BACKWARDS)}};
    return plan;
}

/* The new value of state[index]. It depends on the old ones at index and index - 1 alone, so the
 * state can be rewritten in place from its end. */
SHARED_FN float recorded_entry(const tfan_amax_record_params *p, const record_plan *plan,
                               int64_t index) {
    const int row = (int)(index / (1 + p->history.length));
    const int64_t column = index % (1 + p->history.length);
    const float *old = p->history.state + index;
    const bool moves = row == GRADIENT_ROW || plan->adds_entry;
    if (column == 0) return plan->first_column[row];
    if (column > 1) return moves ? old[-1] : old[0];
    return moves ? seen_amax(p, row) : fmaxf(seen_amax(p, row), old[0]);
}

/* For one thread. */
SHARED_FN void log_backward(const tfan_amax_record_params *p, const record_plan *plan) {
    amax_log *log = (amax_log *)p->history.log;
    if (!log) return;
    log->steps += plan->starts_step;
    log->forwards_since_backward = 0;
    if (plan->adds_entry) log->caller_ends_steps = plan->caller_ended_step;
    log->backwards_in_entry = plan->adds_entry ? 1 : log->backwards_in_entry + 1;
    const float slot = p->in_force[GRADIENT_ROW];
    log_entry *entry = entry_at(log, slot >= 0 && slot < (float)LOG_SLOTS ? (int)slot : NO_SLOT);
    if (!entry->keeps_graph) {
        entry->in_flight -= entry->in_flight > 0;
        entry->checkpointed -= entry->is_recomputed && entry->checkpointed > 0;
    }
    entry->is_recomputed = entry->keeps_graph = false;
    /* The step's end will drop the entry, so it may fill a pipeline until then. */
    if (log->caller_ends_steps) entry->forward = log->forwards;
}
