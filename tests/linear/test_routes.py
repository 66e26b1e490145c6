"""Which GEMM runs on which device, and the layouts that it is handed."""

import re

import pytest
import torch
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._python_dispatch import TorchDispatchMode

import turbofan
from tests.linear.reference import FP8, MXFP4, assert_same_products, operands, products, run
from tests.quantize import reference as formats
from tests.support.gpus import GPUS, as_if_on
from tests.support.watcher import Watcher

ATEN = torch.ops.aten
SCALED_GEMMS = (ATEN._scaled_mm.default, ATEN._scaled_mm_v2.default)
ARCHITECTURES = ["none", "sm_89", "sm_90", "sm_100", "gfx942", "gfx950"]  # as the binding numbers them


class AsIfOn(TorchDispatchMode):
    """Takes the route of another architecture. A scaled GEMM meets torch's Meta checks, and is then worked
    out from its arguments by cuBLASLt's and hipBLASLt's layouts."""

    def __init__(self, architecture):
        super().__init__()
        self.architecture, self.scaled_gemms = ARCHITECTURES.index(architecture), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.turbofan._quantized_mm.default:
            key = torch.DispatchKey.CUDA if args[0].is_cuda else torch.DispatchKey.CPU
            with self:
                return func.redispatch(torch.DispatchKeySet(key), *args, self.architecture)
        if func not in SCALED_GEMMS:
            return func(*args, **kwargs)
        self.scaled_gemms += 1
        return (scaled_mm if func is SCALED_GEMMS[0] else scaled_mm_v2)(*args, **kwargs)


def on_meta(t, dtype=None):
    return torch.empty_strided(t.shape, t.stride(), dtype=dtype or t.dtype, device="meta")


def plus(product, bias, dtype):
    assert bias is None or (bias.dtype == dtype != torch.float32 and bias.shape == product.shape[1:])
    return (product if bias is None else product + bias).to(dtype)


def scaled_mm(a, b, a_scale, b_scale, bias=None, result_scale=None, dtype=None):
    ATEN._scaled_mm(*map(on_meta, (a, b, a_scale, b_scale)), None, None, dtype)
    if a_scale.dim() == 2 and a_scale.shape[1] > 1:
        tiled = b_scale.shape[1] != b.shape[1]
        assert a_scale.T.is_contiguous()
        assert (b_scale.T if tiled else b_scale).is_contiguous()
        assert not tiled or len(b_scale) % 4 == 0
        a_scale = a_scale.repeat_interleave(128, 1)
        b_scale = formats.spread(b_scale, b.shape, 128, 128 if tiled else 1)
    return plus((a.float() * a_scale) @ (b.float() * b_scale), bias, dtype)


def scaled_mm_v2(a, b, a_scale, a_kind, a_order, b_scale, b_kind, b_order, bias, dtype):
    def check(a, b):
        ATEN._scaled_mm_v2(
            a, b, [on_meta(a_scale[0])], a_kind, a_order, [on_meta(b_scale[0])], b_kind, b_order, None, dtype
        )

    if a.dtype != torch.float4_e2m1fn_x2:
        # The Meta check counts only whole tiles of b, where the kernel's counts the last one too.
        whole = b.shape[1] if b_kind == [ScalingType.BlockWise1x128.value] else -(-b.shape[1] // 128) * 128
        check(on_meta(a), torch.empty(whole, b.shape[0], dtype=b.dtype, device="meta").T)
        assert b.T.is_contiguous()
        assert a.dtype == b.dtype == formats.E4M3
    else:
        # It also counts FP4's scales by bytes rather than by values, unlike the kernel's, which comes to the
        # same only for 128 values on sm_100. For MXFP8, which has the same scales, it is right.
        if a.shape[1] == 64 and not torch.version.hip:
            check(on_meta(a), on_meta(b))
        unpacked = [torch.empty(len(t), 2 * t.shape[1], dtype=formats.E4M3, device="meta") for t in (a, b.T)]
        check(unpacked[0], unpacked[1].T)
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        assert bias is None
    return plus(
        values(a, *a_scale, *a_kind, *a_order) @ values(b.T, *b_scale, *b_kind, *b_order).T, bias, dtype
    )


def values(data, scale, kind, order):
    if kind == ScalingType.BlockWise1x128.value:
        return formats.dequantize_fp8(data, scale, "blockwise", torch.float32)
    if kind == ScalingType.BlockWise128x128.value:
        return formats.dequantize_fp8(data, scale.T, "blockwise_2d", torch.float32)
    assert scale.is_contiguous()
    blocks = data.shape[1] // 16
    row, block = torch.arange(len(data))[:, None], torch.arange(blocks)
    index = row * blocks + block
    if order == SwizzleType.SWIZZLE_32_4_4.value:
        tile = row // 128 * (blocks // 4) + block // 4
        index = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
    return formats.dequantize_mxfp4(
        data.view(torch.uint8), scale.view(torch.uint8).flatten()[index], torch.float32
    )


def scaled_gemms_as_if_on(architecture, recipe, inputs):
    with AsIfOn(architecture) as mode:
        actual = run(recipe, *inputs)
    assert_same_products(actual, products(recipe, *inputs))
    return mode.scaled_gemms


@pytest.mark.parametrize("recipe", FP8, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(256, 640, 384), (48, 144, 512), (131, 200, 77), (1, 16, 16)], ids=str)
def test_fp8_layouts_for_sm_90(recipe, dtype, sizes):
    assert scaled_gemms_as_if_on("sm_90", recipe, operands("cpu", dtype, *sizes)) == 3


@pytest.mark.parametrize("recipe", MXFP4, ids=str)
@pytest.mark.parametrize("sizes", [(128, 128, 128), (3, 100, 40), (300, 640, 200)], ids=str)
def test_mxfp4_layouts_for_sm_100(recipe, dtype, sizes):
    assert scaled_gemms_as_if_on("sm_100", recipe, operands("cpu", dtype, *sizes)) == 3


@pytest.mark.parametrize("size", [40, 256])
def test_mxfp4_layouts_for_gfx950(monkeypatch, dtype, size):
    """Torch's Meta check for ROCm counts b's scales by a's rows, so it passes only square products."""
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert scaled_gemms_as_if_on("gfx950", MXFP4[0], operands("cpu", dtype, size, size, size)) == 3


@pytest.mark.parametrize(
    ("architecture", "dtype", "scaled"),
    [
        ("none", torch.bfloat16, ()),
        ("sm_89", torch.bfloat16, ("tensorwise", "rowwise")),
        ("sm_100", torch.float16, ("tensorwise",)),
        ("gfx942", torch.bfloat16, ("tensorwise", "rowwise")),
    ],
)
def test_what_a_device_lacks_is_widened(architecture, dtype, scaled):
    for recipe in [*FP8[::2], MXFP4[0]]:
        count = scaled_gemms_as_if_on(architecture, recipe, operands("cpu", dtype, 40, 200, 48))
        assert count == (3 if recipe.forward in scaled else 0)


class Operands(Watcher):
    """Records the dtypes that each scaled GEMM is given, and runs none."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in SCALED_GEMMS:
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.dtypes.append((args[0].dtype, args[1].dtype))
        return torch.zeros(len(args[0]), args[1].shape[1], dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "cuda", "scaled"),
    [
        ("A100", 13000, ""),
        ("L40S", 13000, "tensorwise rowwise"),
        ("H100", 12080, "tensorwise rowwise"),
        ("H100", 12090, "tensorwise rowwise blockwise"),
        ("B200", 13000, "tensorwise rowwise mxfp4"),
        ("B300", 13000, "tensorwise rowwise mxfp4"),
        ("Thor", 13000, "tensorwise rowwise"),
        ("RTX 5090", 13000, "tensorwise rowwise"),
        ("MI250", 0, ""),
        ("MI300", 0, "tensorwise rowwise"),
        ("MI350", 0, "tensorwise rowwise mxfp4"),
    ],
)
def test_the_gemm_and_the_types_that_each_gpu_gets(name, cuda, scaled):
    e4m3, e5m2 = formats.E4M3, formats.E5M2
    if name == "MI300":
        e4m3, e5m2 = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    x, weight, _, dy = operands("cpu", torch.bfloat16, 40, 200, 48)
    with as_if_on(GPUS[name]._replace(cuda=cuda)):
        assert turbofan.quantize_fp8(x)[0].dtype == e4m3
        for recipe in [*FP8[1::2], MXFP4[0]]:
            with Operands() as gemms:
                run(recipe, x, weight, None, dy)
            expected = [(e4m3, e4m3), (e5m2, e4m3), (e5m2, e4m3)]
            if recipe.forward == "mxfp4":
                expected = [(torch.float4_e2m1fn_x2,) * 2] * 3
            assert gemms.dtypes == (expected if recipe.forward in scaled else []), recipe


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", FP8, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_widened_route_on_a_gpu(recipe, dtype):
    assert scaled_gemms_as_if_on("none", recipe, operands("cuda", dtype, 131, 200, 77)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", FP8, ids=str)
@pytest.mark.parametrize("rows", [1024, 1001])
def test_the_profiler_sees_three_fp8_gemms_and_no_other(recipe, dtype, rows):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel names are those of sm_90")
    x, weight, _, dy = operands("cuda", dtype, rows, 512, 1024)
    with torch.profiler.profile(record_shapes=True) as profile:
        run(recipe, x, weight, None, dy)
        torch.cuda.synchronize()
    events = profile.events()
    calls = [event.name for event in events if re.fullmatch(r"aten::\w*mm(_v2)?", event.name)]
    assert ["_scaled_mm" in name for name in calls] == [True] * 3, calls

    kernels = [event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    # cuBLAS's nvjet kernels spell E4M3 as q and E5M2 as r.
    assert sum(bool(re.search(r"e4m3|nvjet_(sm\d+_)?[qr]{2}", name)) for name in kernels) == 3, kernels
    assert not any("at::native" in name for name in kernels), "a copy, cast or fill ran"


# ---- Products that are added to a matrix

SCALINGS = {"tensorwise": (0, 0), "rowwise": (1, 1), "runs": (2, 2), "tiles": (2, 3)}


def factor(t, scaling):
    """As the products take it, and its values."""
    if scaling is None:
        return (t, None, [0] * 10), t.double()
    layout = [0, scaling, 16, 128 if scaling >= 2 else 16, 0, 0, 0, 0, 1, 1]
    data, scales, *_ = torch.ops.turbofan._quantize_operand(t, layout, None, None)
    recipe = ["tensorwise", "rowwise", "blockwise", "blockwise_2d"][scaling]
    return (data, scales, layout), formats.dequantize_fp8(
        *formats.quantize_fp8(t.cpu(), recipe, formats.E4M3)[:2], recipe, torch.float64
    ).to(t.device)


def factors(device, dtype, kind, m, k, n):
    a, b = (torch.randn(rows, k, device=device).to(dtype) for rows in (m, n))
    if kind == "transposed":
        a, b = a.T.contiguous().T, b.T.contiguous().T
    (a, a_values), (b, b_values) = map(factor, (a, b), SCALINGS.get(kind, (None, None)))
    return (*a, *b), a_values @ b_values.T


def add_to(total, operands, depth):
    """As if it were a weight's main_grad."""
    pytest.importorskip("megatron.core")
    from turbofan.megatron._handles import make_handle

    weight = torch.empty(0)
    weight.main_grad = total
    torch.ops.turbofan._add_to_main_grad(make_handle(weight).number, *operands, *total.shape, depth, weight)


KINDS = pytest.mark.parametrize("kind", ["plain", "transposed", *SCALINGS])
SIZES = pytest.mark.parametrize(
    "sizes", [(256, 640, 384), (48, 200, 144), (131, 40, 77), (16, 0, 16)], ids=str
)


@KINDS
@SIZES
@pytest.mark.parametrize("view", ["fp32", "16 bits", "misaligned", "transposed"])
def test_a_product_is_added_to_a_total(device, kind, sizes, view):
    m, k, n = sizes
    operands, product = factors(device, torch.bfloat16, kind, *sizes)
    memory = 8 * torch.randn(m * n + 8, device=device)
    memory = memory.bfloat16() if view == "16 bits" else memory
    total = memory[1 if view == "misaligned" else 0 :][: m * n]
    total = total.view(n, m).T if view == "transposed" else total.view(m, n)
    expected, beyond = total + product, memory[-7:].clone()
    add_to(total, operands, k)
    tolerance = 2**-7 if view == "16 bits" else 2**-10
    torch.testing.assert_close(total.double(), expected, rtol=tolerance, atol=4 * tolerance * k**0.5)
    assert torch.equal(memory[-7:], beyond)


@KINDS
@SIZES
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_takes_an_addend(device, kind, sizes, has_bias):
    m, k, n = sizes
    operands, product = factors(device, torch.bfloat16, kind, *sizes)
    bias, addend = (8 * torch.randn(shape, device=device).bfloat16() for shape in ((n,), (m, n)))
    before, BF16 = addend.clone(), 15
    y = torch.ops.turbofan._quantized_mm(*operands, bias if has_bias else None, addend, m, n, k, BF16)
    expected = product + addend + bias * has_bias
    torch.testing.assert_close(y.double(), expected, rtol=2**-7, atol=2**-5 * (2 + k**0.5))
    assert torch.equal(addend, before)


@pytest.mark.gpu
@KINDS
def test_the_gemm_itself_adds(kind):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuBLASLt has all of these on sm_90")
    operands, _ = factors("cuda", torch.bfloat16, kind, 256, 640, 384)
    total = torch.zeros(256, 384, device="cuda")
    addend, bias = total.bfloat16(), total[0].bfloat16()
    with torch.profiler.profile() as profile:
        add_to(total, operands, 640)
        torch.ops.turbofan._quantized_mm(*operands, bias, addend, 256, 384, 640, 15)
    assert not [event.name for event in profile.events() if re.match(r"aten::(add|\w*mm)", event.name)]
