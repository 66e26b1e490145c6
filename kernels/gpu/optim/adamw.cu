/* AdamW on fp32 state. A thread has four elements of every operand in flight: neighbours where all
 * operands are aligned for that, and else a block's width apart. H is the type of those that have
 * 16 bits. */
#include "chunks.cuh"

/* Where a chunk starts in each. Those that it lacks are NULL, as one of the gradients is. */
struct operands {
    void *weight, *m, *v, *rounded;
    const void *wide_gradient, *narrow_gradient;
    bool takes_edits;
};

/* Each gradient has registers of its own, so that no load waits for a choice between them. */
template <tfan_dtype H, int N> struct loaded_packets {
    packet<TFAN_F32, N> weight, m, v, wide_gradient;
    packet<H, N> narrow_gradient, rounded;
};

template <tfan_dtype H, int N>
DEVICE_FN loaded_packets<H, N> load_operands(const operands &o, int at, bool wanted) {
    return {load_packet<TFAN_F32, N>(o.weight, at, wanted),
            load_packet<TFAN_F32, N>(o.m, at, wanted),
            load_packet<TFAN_F32, N>(o.v, at, wanted),
            load_packet<TFAN_F32, N>(o.wide_gradient, at, wanted && o.wide_gradient),
            load_packet<H, N>(o.narrow_gradient, at, wanted && o.narrow_gradient),
            load_packet<H, N>(o.rounded, at, wanted && o.takes_edits)};
}

template <tfan_dtype H, int N>
DEVICE_FN void update_packets(const operands &o, const adamw_terms &terms,
                              const loaded_packets<H, N> &loaded, int at) {
    float weight[N], m[N], v[N], wide[N], narrow[N], expected[N], found[N];
    unpack(weight, loaded.weight), unpack(m, loaded.m), unpack(v, loaded.v);
    unpack(wide, loaded.wide_gradient), unpack(narrow, loaded.narrow_gradient);
    unpack(expected, rounded<H>(weight)), unpack(found, loaded.rounded);
    UNROLL for (int i = 0; i < N; i++) {
        if (o.takes_edits) weight[i] = unless_edited(weight[i], expected[i], found[i]);
        move_moments(&terms, o.wide_gradient ? wide[i] : narrow[i], weight[i], &m[i], &v[i]);
        weight[i] = moved_weight(&terms, weight[i], m[i], sqrtf(v[i]));
    }
    store_packet(o.weight, at, true, rounded<TFAN_F32>(weight));
    store_packet(o.m, at, true, rounded<TFAN_F32>(m));
    store_packet(o.v, at, true, rounded<TFAN_F32>(v));
    store_packet(o.rounded, at, o.rounded != nullptr, rounded<H>(weight));
}

template <tfan_dtype H, int N>
DEVICE_FN void update_run(const operands &o, const adamw_terms &terms, int begin, int end) {
    constexpr int LOADS = THREAD_ELEMENTS / N, STRIDE = OPTIM_THREADS * N;
    NO_UNROLL for (int first = begin + (int)threadIdx.x * N; first < end;
                    first += LOADS * STRIDE) {
        loaded_packets<H, N> batch[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++)
            batch[i] = load_operands<H, N>(o, first + i * STRIDE, first + i * STRIDE < end);
        UNROLL for (int i = 0; i < LOADS; i++)
            if (first + i * STRIDE < end) update_packets(o, terms, batch[i], first + i * STRIDE);
    }
}

template <tfan_dtype H>
DEVICE_FN void update_chunk(const operands &o, const adamw_terms &terms, int count) {
    const uintptr_t wide =
        (uintptr_t)o.weight | (uintptr_t)o.m | (uintptr_t)o.v | (uintptr_t)o.wide_gradient;
    const uintptr_t narrow = (uintptr_t)o.rounded | (uintptr_t)o.narrow_gradient;
    const int in_packets = wide % 16 == 0 && narrow % 8 == 0 ? count - count % THREAD_ELEMENTS : 0;
    update_run<H, THREAD_ELEMENTS>(o, terms, 0, in_packets);
    update_run<H, 1>(o, terms, in_packets, count);
}

static __global__ void __launch_bounds__(OPTIM_THREADS, 4) update_chunks(
    KERNEL_ARGS(adamw_args) a) {
    pdl_wait();
    if (is_skipped(&a)) return;
    const chunk c = find_part(a);
    if (c.count <= 0) return;
    const tfan_adamw_tensor *t = (const tfan_adamw_tensor *)c.entry;
    const tfan_vector values = t->gradient.values, copy = t->rounded;
    const void *gradient = element_at(values.data, values.dtype, c.first);
    const operands o = {(float *)t->weight.data + c.first,
                        element_at(t->exp_avg.data, TFAN_F32, c.first),
                        element_at(t->exp_avg_sq.data, TFAN_F32, c.first),
                        copy.data ? element_at(copy.data, copy.dtype, c.first) : nullptr,
                        values.dtype == TFAN_F32 ? gradient : nullptr,
                        values.dtype == TFAN_F32 ? nullptr : gradient,
                        copy.data && !a.trusts_weights};
    const adamw_terms terms = adamw_terms_of(t);
    if ((copy.data ? copy.dtype : values.dtype) == TFAN_F16)
        update_chunk<TFAN_F16>(o, terms, c.count);
    else
        update_chunk<TFAN_BF16>(o, terms, c.count);
}

/* A launch of its own, since all of a tensor's blocks read the count. */
static __global__ void __launch_bounds__(OPTIM_THREADS) count_steps(KERNEL_ARGS(adamw_args) a) {
    const int64_t index = (int64_t)blockIdx.x * OPTIM_THREADS + threadIdx.x;
    pdl_wait();
    pdl_launch_dependents();
    if (index < a.list.count && !is_skipped(&a)) count_step(&a, index);
}

const void *const count_steps_kernel = (const void *)count_steps;
const void *const update_chunks_kernel = (const void *)update_chunks;
