/* Attention: checks a call and hands it to the device's kernels. */
#include "attention.h"

#include <math.h>
#include <string.h>

#include "cpu/attention_cpu.h"
#include "gpu/attention_sm90.h"
#include "gpu/runtime.h"

bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device) {
    if (device->kind == TFAN_CPU) return true;
    /* The copy engine takes 16-byte aligned rows and byte strides below 2^40. */
    const int64_t strides[] = {tensor->batch_stride, tensor->seq_stride, tensor->head_stride};
    for (int i = 0; i < 3; i++)
        if (strides[i] <= 0 || strides[i] % 8 != 0 || strides[i] >= (int64_t)1 << 39) return false;
    return aligned_16(tensor->data);
}

int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device) {
    return device->kind == TFAN_CPU ? dim : round_up(dim, 8);
}

static tfan_status check_size(const char *name, int64_t size, int64_t least, int64_t most) {
    REQUIRE(size >= least && size <= most, TFAN_INVALID, "%s is %lld; it must be from %lld to %lld",
            name, (long long)size, (long long)least, (long long)most);
    return success();
}

static tfan_status check_problem(const tfan_attn_params *p, const tfan_device *device) {
    TRY(check_dtype("q", p->dtype));
    TRY(check_size("the batch size", p->batch, 0, INT32_MAX));
    TRY(check_size("q's sequence length", p->seq_q, 0, ATTN_MAX_SEQ));
    TRY(check_size("k's sequence length", p->seq_k, 0, ATTN_MAX_SEQ));
    TRY(check_size("q's number of heads", p->heads, 0, INT32_MAX));
    TRY(check_size("k's number of heads", p->kv_heads, 0, INT32_MAX));
    TRY(check_size("q's head dim", p->dim, 1, ATTN_MAX_DIM));
    TRY(check_size("v's head dim", p->dim_v, 1, ATTN_MAX_DIM));
    REQUIRE(p->kv_heads > 0 ? p->heads % p->kv_heads == 0 : p->heads == 0, TFAN_INVALID,
            "k and v have %lld heads, which must divide q's %lld", (long long)p->kv_heads,
            (long long)p->heads);
    REQUIRE((double)p->batch * (double)max_i64(p->heads, p->kv_heads) *
                    (double)max_i64(p->seq_q, p->seq_k) <
                0x1p48,
            TFAN_INVALID, "batch * heads * sequence length must be below 2^48");
    REQUIRE(p->scale >= 0 && isfinite(p->scale * LOG2_E), TFAN_INVALID,
            "softmax_scale is %g; it must be finite and not negative", (double)p->scale);
    if (device->kind == TFAN_CPU) return success();

    REQUIRE(p->dtype != TFAN_F32, TFAN_UNSUPPORTED,
            "q is float32; attention on a GPU takes bfloat16 or float16. Cast q, k and v, or use "
            "autocast");
    REQUIRE(
        p->dim <= 128 && p->dim % 8 == 0 && p->dim_v <= 128 && p->dim_v % 8 == 0, TFAN_UNSUPPORTED,
        "the head dims are %lld (q, k) and %lld (v); attention on a GPU takes multiples of 8 up "
        "to 128",
        (long long)p->dim, (long long)p->dim_v);
    REQUIRE(!p->deterministic, TFAN_UNSUPPORTED,
            "deterministic is True, but on a GPU the backward sums dq in no fixed order");
    return success();
}

static int64_t query_rows(const tfan_attn_params *p) { return p->batch * p->heads * p->seq_q; }
static int64_t key_rows(const tfan_attn_params *p) { return p->batch * p->kv_heads * p->seq_k; }

static tfan_status check_tensor(const char *name, const tfan_attn_tensor *tensor, int64_t rows,
                                const tfan_device *device) {
    if (rows == 0) return success();
    REQUIRE(tensor->data, TFAN_INVALID, "%s must not be NULL", name);
    REQUIRE(tfan_attn_layout_ok(tensor, device), TFAN_INVALID,
            "%s is at %p with strides (%lld, %lld, %lld); a GPU needs 16-byte alignment and "
            "strides that are positive multiples of 8",
            name, tensor->data, (long long)tensor->batch_stride, (long long)tensor->seq_stride,
            (long long)tensor->head_stride);
    return success();
}

static tfan_status check_fwd(const tfan_attn_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_problem(p, device));
    TRY(check_tensor("q", &p->q, query_rows(p), device));
    TRY(check_tensor("k", &p->k, key_rows(p), device));
    TRY(check_tensor("v", &p->v, key_rows(p), device));
    TRY(check_tensor("out", &p->out, query_rows(p), device));
    REQUIRE(p->lse || query_rows(p) == 0, TFAN_INVALID, "lse must not be NULL");
    return success();
}

static tfan_status check_bwd(const tfan_attn_bwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_fwd(&p->fwd, device));
    TRY(check_tensor("dout", &p->dout, query_rows(&p->fwd), device));
    if (p->dq.data) TRY(check_tensor("dq", &p->dq, query_rows(&p->fwd), device));
    if (p->dk.data) TRY(check_tensor("dk", &p->dk, key_rows(&p->fwd), device));
    if (p->dv.data) TRY(check_tensor("dv", &p->dv, key_rows(&p->fwd), device));
    return success();
}

static tfan_status require_sm90(const tfan_device *device, gpu_facts *facts) {
#ifdef TFAN_CUDA
    TRY(gpu_select(device, facts));
#else
    (void)device;
#endif
    REQUIRE(facts->capability == 90, TFAN_UNSUPPORTED,
            "this GPU is sm_%d; attention runs on sm_90 (H100, H200) and on the CPU",
            facts->capability);
    REQUIRE(strstr(TFAN_ARCHITECTURES, "sm_90a"), TFAN_UNSUPPORTED,
            "this build of turbofan (%.60s) has no attention kernels for sm_90. Rebuild: "
            "TORCH_CUDA_ARCH_LIST=9.0 pip install --force-reinstall --no-deps <turbofan's source>",
            TFAN_ARCHITECTURES);
    return success();
}

static tfan_status attn_fwd(const tfan_attn_params *p, const tfan_device *device, scratch memory) {
    TRY(check_fwd(p, device));
    if (device->kind == TFAN_GPU) {
        gpu_facts facts = {0};
        TRY(require_sm90(device, &facts));
#ifdef TFAN_SM90
        return attn_fwd_sm90(p, device, &facts, memory);
#endif
    }
    CLAIM_SCRATCH(memory, attn_fwd_cpu_workspace(device));
    attn_fwd_cpu(p, device, memory.given.data);
    return success();
}

static tfan_status attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_bwd(p, device));
    if (device->kind == TFAN_GPU) {
        gpu_facts facts = {0};
        TRY(require_sm90(device, &facts));
#ifdef TFAN_SM90
        return attn_bwd_sm90(p, device, &facts, memory);
#endif
    }
    CLAIM_SCRATCH(memory, attn_bwd_cpu_workspace(p, device));
    attn_bwd_cpu(p, device, memory.given.data);
    return success();
}

tfan_status tfan_attn_fwd_workspace(const tfan_attn_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return attn_fwd(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_attn_fwd(const tfan_attn_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return attn_fwd(p, device, (scratch){.given = workspace});
}

tfan_status tfan_attn_bwd_workspace(const tfan_attn_bwd_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return attn_bwd(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return attn_bwd(p, device, (scratch){.given = workspace});
}
