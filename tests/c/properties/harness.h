/* Random calls of the C API. A trial draws valid params, and then spoils them one field at a time.
 * Values are left to the tests that have a reference; these are about memory and refusals. */
#pragma once

#include <math.h>

#include "shared/common.h"
#include "turbofan.h"

/* The kernels are the GPU's, on the emulator. */
extern bool on_gpu;

/* ---- draws.c ---- */

void seed_draws(uint64_t seed);
int64_t between(int64_t least, int64_t most);
bool one_in(int64_t count);
/* Favours 0, 1 and the edges of tiles. */
int64_t draw_size(int64_t most);
/* Favours the edges of integer types and of the API's limits. */
int64_t wild(void);
tfan_dtype draw_dtype(void);

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define ONE_OF(type, ...) ((type[]){__VA_ARGS__})[between(0, COUNT_OF(((type[]){__VA_ARGS__})) - 1)]

/* Gives wild values to some of the int64_t that the pointers name. */
#define SCRAMBLE(...) scramble((int64_t *[]){__VA_ARGS__, NULL})
void scramble(int64_t **fields);

/* ---- buffers.c. Each has exactly the bytes that the API says, beside pages that fault. ---- */

typedef enum { INPUT, OUTPUT } role;
/* It continues tfan_dtype. */
typedef enum { FLOATS = TFAN_F32, BYTES = TFAN_F16 + 1, INTS, LONGS } element;

/* Dimensions that have strides, and inside them a dense run. */
typedef struct {
    int rank;
    int64_t sizes[4], run;
    bool aligned; /* to 16 bytes, with strides that are positive multiples of 8 */
} extents;

void *dense(role use, int type, int64_t count);
void *aligned(role use, int type, int64_t count);
/* In any order and direction, with gaps. An input may also be broadcast. */
void *strided(role use, int type, extents shape, int64_t *strides);
tfan_workspace scratch_of(size_t bytes, uint8_t fill);

/* Frees all, and draws whether values are wild and whether empty buffers are NULL. */
void reset_buffers(void);
/* Fills the outputs, and remembers the inputs. */
void prepare_buffers(uint8_t fill);
bool inputs_are_untouched(void);
bool outputs_are_untouched(void);
/* These two follow calls with different fills. They give the first faulty output, or -1. */
void remember_outputs(void);
int output_that_differs_or_has_holes(void);

/* ---- main.c ---- */

typedef struct {
    const void *params;
    tfan_status (*run)(const void *params, const tfan_device *device, tfan_workspace workspace);
    tfan_status (*query)(const void *params, const tfan_device *device,
                         size_t *bytes); /* or NULL */
} api_call;

tfan_device draw_device(void);
/* For the rest of the trial, in place of the NVIDIA GPU that was drawn. */
void emulate_sm90(void);

/* It succeeds, writes each element of its outputs and nothing else, and gives the same bits
 * whatever the threads, and whatever its outputs and workspace held. */
void expect_results(api_call call);
/* It succeeds and leaves its inputs alone. */
void expect_success(api_call call);
/* For wild sizes: the query, and the call itself if `runs`, either succeed or say why not. */
void expect_an_answer(api_call call, bool runs);
/* It says why, and writes nothing. */
void expect_refusal(api_call call, const char *what);

#define REFUSES(call, field, value)                                                                \
    do {                                                                                           \
        const __typeof__(field) valid = (field);                                                   \
        (field) = (value);                                                                         \
        expect_refusal(call, #field " = " #value);                                                 \
        (field) = valid;                                                                           \
    } while (0)

#define BELOW(least) ONE_OF(int64_t, (least) - 1, INT32_MIN, INT64_MIN)
#define ABOVE(most) ONE_OF(int64_t, (int64_t)(most) + 1, INT64_MAX)
#define OUTSIDE(least, most) (one_in(2) ? BELOW(least) : ABOVE(most))
#define NOT_A_FACTOR ONE_OF(float, -1e-30f, NAN, INFINITY, -INFINITY)
#define NOT_AN_ENUM ONE_OF(int, -1, 5, 256, INT32_MIN)

_Noreturn void fail(const char *expected, const char *detail);

static inline void expect(bool holds, const char *what, const char *detail) {
    if (!holds) fail(what, detail);
}

#define EXPECT(condition) expect(condition, #condition, "")

/* ---- The trials ---- */

/* Defines one, which the program and the tests find by its name. */
#define TRIAL(name)                                                                                \
    __attribute__((visibility("default"))) void name##_trial(void);                                \
    void name##_trial(void)

/* quantize.c. For a matrix of these sizes. */
tfan_quantize_request draw_request(int64_t rows, int64_t cols);

/* attention.c. Offsets are multiples of `step`. */
tfan_attn_sequences draw_sequences(int64_t batch, int64_t rows, bool packed, int step);
void spoil_sequences(const tfan_attn_sequences *s, int64_t batch, int64_t rows);
tfan_attn_tensor draw_tensor(role use, tfan_dtype dtype, extents shape);
int8_t *draw_remainder(role use, int64_t rows, int64_t dim);
