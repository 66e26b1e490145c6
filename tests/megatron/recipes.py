"""Published recipes with all their flags and real sizes, and what shrinks each to a test.

Megatron-Bridge's are Python, so each field is given as the launcher's flag for it. Data and tokenizers are
Megatron's mock ones, and paths are the test's.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    model: str  # the model, and how it is trained: all that Megatron's stock layers need on one rank
    system: str  # parallelism, fusions, precision and logging
    small_model: str
    small_system: str
    ranks: int


# For all. The learning rate grows as the width shrinks.
SMALL = """--hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --lr 2e-3 --micro-batch-size 1"""
# Padding it for two tensor ranks adds no row.
VOCABULARY = "--vocab-size 255"
_ITERATIONS = "--train-iters 4 --lr-decay-iters 100 --lr-warmup-iters 1"
_SAMPLES = "--global-batch-size 2 --train-samples 8 --lr-decay-samples 200"
_GQA = "--num-query-groups 2 --kv-channels 64"
_EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 128"
_TP, _PP, _EP, _CP = (
    *(f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert")),
    "--context-parallel-size 2",
)

# ---- Megatron-LM

# examples/llama/train_llama3_8b_h100_fp8.sh. Its tensor and context sizes grow, as in Megatron-Bridge's.
LLAMA3_8B = Recipe(
    """--use-mcore-models --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --kv-channels 128 --seq-length 8192
    --max-position-embeddings 8192 --position-embedding-type rope --rotary-base 1000000 --rotary-percent 1.0
    --attention-dropout 0.0 --hidden-dropout 0.0 --swiglu --normalization RMSNorm --init-method-std 0.0134
    --untie-embeddings-and-output-weights --disable-bias-linear --apply-layernorm-1p
    --micro-batch-size 1 --global-batch-size 128 --train-samples 1953125000 --lr-decay-samples 1949218748
    --lr-warmup-samples 3906252 --lr 0.00015 --min-lr 0.00001 --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5
    --lr-decay-style cosine --clip-grad 1.0 --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --bf16
    --calculate-per-token-loss --use-distributed-optimizer --split 99,1,0""",
    """--attention-backend fused --grad-reduce-in-bf16 --cross-entropy-loss-fusion --manual-gc
    --empty-unused-memory-level 1 --exit-duration-in-mins 235
    --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather
    --tensor-model-parallel-size 1 --context-parallel-size 1 --sequence-parallel
    --overlap-grad-reduce --overlap-param-gather --data-cache-path cache --tiktoken-pattern v2
    --no-create-attention-mask-in-dataloader --no-mmap-bin-files --num-workers 1
    --log-interval 1 --eval-iters 32 --eval-interval 100 --save-interval 1000 --log-throughput
    --profile --profile-step-start 4 --profile-step-end 6 --ckpt-format torch_dist
    --distributed-timeout-minutes 60 --tensorboard-dir tensorboard""",
    f"--num-layers 2 {_GQA} {_SAMPLES} --lr-warmup-samples 2",
    f"{_TP} {_CP} --eval-iters 1 --eval-interval 2 --profile-step-start 2 --profile-step-end 3",
    ranks=4,
)

# examples/mixtral/train_mixtral_8x7b_distributed.sh. The last line is from the same recipe in
# megatron/core/transformer/moe/README.md.
MIXTRAL = Recipe(
    """--use-mcore-models --disable-bias-linear --seq-length 4096 --max-position-embeddings 32768
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --init-method-std 0.01
    --attention-dropout 0.0 --hidden-dropout 0.0 --normalization RMSNorm --position-embedding-type rope
    --swiglu --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 8
    --no-position-embedding --rotary-base 1000000
    --num-experts 8 --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2
    --micro-batch-size 1 --global-batch-size 256 --lr 1e-4 --train-iters 500000 --lr-decay-iters 320000
    --lr-decay-style cosine --min-lr 1.0e-5 --weight-decay 0.1 --lr-warmup-iters 500 --clip-grad 1.0 --bf16
    --use-distributed-optimizer --split 99990,8,2""",
    """--no-masked-softmax-fusion --moe-grouped-gemm --moe-token-dispatcher-type alltoall
    --overlap-param-gather --overlap-grad-reduce --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 4 --expert-model-parallel-size 8 --sequence-parallel
    --log-interval 1 --save-interval 10000 --eval-interval 1000 --eval-iters 10
    --tensorboard-dir tensorboard --no-load-optim --no-load-rng
    --moe-permute-fusion --num-layers-per-virtual-pipeline-stage 8""",
    f"--num-layers 4 {_GQA} {_EXPERTS} {_ITERATIONS} --global-batch-size 4",
    f"{_PP} {_EP} --num-layers-per-virtual-pipeline-stage 1 --eval-iters 1 --eval-interval 2",
    ranks=4,
)

# examples/gptoss/02_train.sh
GPT_OSS = Recipe(
    """--disable-bias-linear --untie-embeddings-and-output-weights --normalization RMSNorm --num-layers 12
    --hidden-size 512 --ffn-hidden-size 2048 --num-attention-heads 64 --group-query-attention
    --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192 --use-mcore-models
    --rotary-percent 1.0 --rope-type rope --position-embedding-type rope --rotary-base 10000 --quick-geglu
    --glu-linear-offset 1.0 --softmax-type learnable --window-attn-skip-freq 2
    --activation-func-clamp-value 7.0 --window-size 127,0 --no-bias-gelu-fusion --no-bias-dropout-fusion
    --num-experts 4 --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-3
    --moe-ffn-hidden-size 2048 --moe-router-dtype fp32 --moe-z-loss-coeff 1e-3
    --micro-batch-size 1 --global-batch-size 128 --lr 1.0e-5 --train-samples 1953125000
    --lr-decay-samples 1949218748 --lr-decay-style cosine --min-lr 1.0e-6 --weight-decay 0.1
    --lr-warmup-fraction 0.05 --clip-grad 1.0 --bf16 --use-distributed-optimizer --split 99,1,0""",
    """--no-masked-softmax-fusion --transformer-impl transformer_engine --no-rope-fusion --moe-grouped-gemm
    --moe-token-dispatcher-type alltoall --overlap-param-gather --overlap-grad-reduce --moe-permute-fusion
    --data-cache-path cache --tiktoken-pattern v2 --no-create-attention-mask-in-dataloader
    --no-mmap-bin-files --num-workers 1 --use-flash-attn --attention-softmax-in-fp32
    --accumulate-allreduce-grads-in-fp32 --disable-bf16-reduced-precision-matmul --recompute-activations
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 8 --expert-model-parallel-size 1
    --sequence-parallel --context-parallel-size 1
    --fp8-format hybrid --fp8-param-gather --fp8-amax-compute-algo max --fp8-amax-history-len 1024
    --log-interval 1 --save-interval 10000 --eval-interval 50000000 --eval-iters 0
    --tensorboard-dir tensorboard --moe-per-layer-logging --no-load-optim --no-load-rng --log-throughput""",
    f"--num-layers 2 {_GQA} {_EXPERTS} {_SAMPLES} --lr-decay-samples 40 --window-size 15,0",
    _PP,
    ranks=2,
)

# ---- Megatron-Bridge 0.8

# recipes/common.py
_BRIDGES_MODEL = """--bf16 --use-distributed-optimizer --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine
    --adam-beta1 0.9 --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0 --seed 1234 --split 9999,8,2
    --normalization RMSNorm --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
    --seq-length 4096"""
_BRIDGES_SYSTEM = """--transformer-impl transformer_engine --overlap-grad-reduce --overlap-param-gather
    --manual-gc --manual-gc-interval 100 --eval-interval 500 --eval-iters 32 --log-interval 10
    --save-interval 500 --ckpt-format torch_dist --tensorboard-dir tensorboard --log-timers-to-tensorboard
    --no-create-attention-mask-in-dataloader --dataloader-type single --num-workers 8
    --moe-permute-fusion --moe-grouped-gemm --cross-entropy-loss-fusion --expert-tensor-parallel-size 1"""
# perf_recipes/_common.py
_BENCHMARK = """--grad-reduce-in-bf16 --no-check-for-nan-in-loss-and-grad --moe-router-force-load-balancing
    --moe-router-fusion --eval-iters 0"""
_FP8_CURRENT = "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather"
_SMALL_BRIDGE = "--log-interval 1 --num-workers 0"
_EVALUATED = "--eval-iters 1 --eval-interval 2"

# recipes/qwen/h100/qwen3_moe.py: qwen3_30b_a3b_pretrain_8gpu_h100_bf16_config
QWEN3_30B_A3B = Recipe(
    f"""{_BRIDGES_MODEL} --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32
    --group-query-attention --num-query-groups 4 --kv-channels 128 --qk-layernorm --norm-epsilon 1e-6 --swiglu
    --disable-bias-linear --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 40960
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-router-load-balancing-type aux_loss
    --moe-aux-loss-coeff 1e-3 --init-method-std 0.02
    --train-iters 300000 --lr-warmup-iters 500 --global-batch-size 32 --micro-batch-size 2""",
    f"""{_BRIDGES_SYSTEM} --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2
    --expert-model-parallel-size 4 --sequence-parallel --ddp-average-in-collective
    --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep --cross-entropy-fusion-impl te
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
    f"--num-layers 2 {_GQA} {_EXPERTS} {_ITERATIONS} --global-batch-size 2",
    f"{_SMALL_BRIDGE} {_EVALUATED} {_TP} {_PP} {_EP}",
    ranks=4,
)

# perf_recipes/qwen/h100/qwen3_moe.py: qwen3_30b_a3b_pretrain_16gpu_h100_fp8cs_config
QWEN3_30B_A3B_FP8 = QWEN3_30B_A3B._replace(
    system=f"""{_BRIDGES_SYSTEM} {_BENCHMARK} {_FP8_CURRENT} --expert-model-parallel-size 16
    --ddp-average-in-collective --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep
    --moe-hybridep-num-sms 32 --cross-entropy-fusion-impl te --use-precision-aware-optimizer --tp-comm-overlap
    --cuda-graph-impl transformer_engine --cuda-graph-scope attn moe_router moe_preprocess
    --cuda-graph-warmup-steps 3 --te-rng-tracker""",
    small_system=f"{_SMALL_BRIDGE} {_EP} --cuda-graph-warmup-steps 1",
    ranks=2,
)

# recipes/deepseek/h100/deepseek_v3.py: deepseek_v3_pretrain_1024gpu_h100_bf16_config
_DEEPSEEKS_SYSTEM = f"""{_BRIDGES_SYSTEM} --tensor-model-parallel-size 2 --expert-model-parallel-size 64
    --sequence-parallel --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep
    --cross-entropy-fusion-impl te --manual-gc-interval 5 --grad-reduce-in-bf16 --ddp-average-in-collective
    --use-precision-aware-optimizer --main-params-dtype fp32 --main-grads-dtype bf16 --exp-avg-dtype bf16
    --exp-avg-sq-dtype bf16"""
DEEPSEEK_V3 = Recipe(
    f"""{_BRIDGES_MODEL} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64
    --v-head-dim 128 --kv-channels 128 --qk-layernorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear
    --position-embedding-type rope --rope-type yarn --rotary-base 10000 --rotary-scaling-factor 40
    --mscale 1.0 --mscale-all-dim 1.0 --max-position-embeddings 163840
    --make-vocab-size-divisible-by 1280
    --num-experts 256 --moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 2048 --moe-router-topk 8
    --moe-shared-expert-intermediate-size 2048 --moe-router-num-groups 8 --moe-router-group-topk 4
    --moe-router-topk-scaling-factor 2.5 --moe-router-score-function sigmoid --moe-router-pre-softmax
    --moe-router-enable-expert-bias --moe-router-dtype fp32 --moe-router-load-balancing-type seq_aux_loss
    --moe-aux-loss-coeff 1e-4 --mtp-num-layers 1 --mtp-loss-scaling-factor 0.1 --init-method-std 0.006
    --train-iters 1000000 --lr-warmup-iters 2000 --global-batch-size 4096 --micro-batch-size 1""",
    f"""{_DEEPSEEKS_SYSTEM} --no-rope-fusion --pipeline-model-parallel-size 16
    --pipeline-model-parallel-layout Etttt|(tttt|)*14tmL""",
    f"""--num-layers 2 --q-lora-rank 128 --kv-lora-rank 128 --make-vocab-size-divisible-by 64
    --moe-layer-freq [0]+[1] {_EXPERTS} --num-experts 8 --moe-shared-expert-intermediate-size 128
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 4
    {_ITERATIONS} --global-batch-size 2""",
    f"{_SMALL_BRIDGE} {_EVALUATED} {_PP} {_EP} --pipeline-model-parallel-layout Et|tmL",
    ranks=4,
)

# perf_recipes/deepseek/h100/deepseek_v3.py: deepseek_v3_pretrain_1024gpu_h100_fp8cs_config
DEEPSEEK_V3_FP8 = DEEPSEEK_V3._replace(
    system=f"""{_DEEPSEEKS_SYSTEM.replace("--overlap-grad-reduce --overlap-param-gather", "")} {_BENCHMARK}
    {_FP8_CURRENT} --enable-experimental --recompute-granularity selective --recompute-modules mla_up_proj mlp
    --moe-hybridep-num-sms 32 --pipeline-model-parallel-size 8
    --pipeline-model-parallel-layout Et|(tt|)*30mL""",
    small_system=f"{_SMALL_BRIDGE} {_PP} {_EP} --pipeline-model-parallel-layout E|t|t|mL",
)

# recipes/gpt_oss/h100/gpt_oss.py: gpt_oss_20b_pretrain_16gpu_h100_bf16_config
GPT_OSS_20B = Recipe(
    f"""{_BRIDGES_MODEL} --num-layers 24 --hidden-size 2880 --ffn-hidden-size 2880 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --kv-channels 64 --add-qkv-bias --quick-geglu
    --glu-linear-offset 1.0 --activation-func-clamp-value 7.0 --no-bias-dropout-fusion
    --softmax-type learnable
    --window-size 127,0 --window-attn-skip-freq 2 --position-embedding-type yarn --rotary-base 150000
    --rotary-scaling-factor 32 --yarn-original-max-position-embeddings 4096 --yarn-beta-fast 32
    --yarn-beta-slow 1 --no-yarn-correction-range-round-to-int --max-position-embeddings 131072
    --num-experts 32 --moe-router-topk 4 --moe-ffn-hidden-size 2880 --moe-router-load-balancing-type none
    --calculate-per-token-loss
    --train-iters 1000000 --lr-warmup-iters 2000 --global-batch-size 512 --micro-batch-size 1""",
    f"""{_BRIDGES_SYSTEM} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4
    --expert-model-parallel-size 4 --sequence-parallel --cp-comm-type a2a --moe-token-dispatcher-type alltoall
    --cross-entropy-fusion-impl native""",
    f"--num-layers 2 {_GQA} {_EXPERTS} {_ITERATIONS} --global-batch-size 2 --window-size 15,0",
    f"{_SMALL_BRIDGE} {_EVALUATED} {_PP} {_EP}",
    ranks=4,
)

RECIPES = {name.lower(): recipe for name, recipe in dict(vars()).items() if isinstance(recipe, Recipe)}
