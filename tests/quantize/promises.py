"""This family's rows of tests/promises/table.py."""

import torch

import turbofan
from tests.attention.cases import FP32
from tests.promises.calls import Operator, Promise
from tests.promises.parts import ONE_STRIDE, exempt
from tests.quantize import reference as quantize_reference
from tests.support import reference

CONSTANT = "Their results carry no gradient"
SATURATES = "They saturate, and a NaN or an infinity spoils the scale"
DENSE_CODES = "`data` and `scale` are copied unless they are contiguous"


def bit_for_bit(definition):
    def judge(given, found, incoming):
        quantize_reference.assert_same_bits(found.values(), reference.as_tuple(definition(**given)))

    return judge


def quantize_fp8(x, recipe, with_transpose):
    copies = (x, x.T) if with_transpose else (x,)
    return [
        t for copy in copies for t in quantize_reference.quantize_fp8(copy, recipe, quantize_reference.E4M3)
    ]


def quantize_mxfp4(x, hadamard):
    parts = quantize_reference.quantize_mxfp4(x.reshape(-1, x.shape[-1]), rotate=hadamard)
    return [t.view(*x.shape[:-1], -1) for t in parts]


def quantizer(definition, options, others, **fields):
    return Operator(
        definition.__name__,
        lambda make, b, s: {"x": make.normal(b * s, 200)} | options,
        bit_for_bit(definition),
        others=lambda make, given: others,
        exempt=exempt(CONSTANT, Promise.BACKWARD)
        | exempt(SATURATES, Promise.OVERFLOW)
        | exempt(ONE_STRIDE, Promise.TRANSPOSES),
        **fields,
    )


def dequantizer(name, others, **options):
    def arguments(make, b, s):
        data, scale = getattr(turbofan, name.removeprefix("de"))(
            4 * make.normal(b * s, 200, dtype=FP32), **options
        )
        return {"data": data, "scale": scale, "dtype": make.dtype} | options

    return Operator(
        name,
        arguments,
        bit_for_bit(getattr(quantize_reference, name)),
        others=lambda make, given: {"dtype": FP32} | others,
        exempt=exempt(CONSTANT, Promise.BACKWARD) | exempt(DENSE_CODES, Promise.SLICES, Promise.TRANSPOSES),
    )


ROWS = [
    quantizer(
        quantize_fp8,
        {"recipe": "rowwise", "with_transpose": True},
        {"recipe": "blockwise", "dtype": torch.float8_e5m2},
    ),
    quantizer(
        quantize_mxfp4, {"hadamard": True}, {"scale_rule": "floor"}, random={"stochastic_rounding": True}
    ),
    dequantizer("dequantize_fp8", {"recipe": "rowwise"}, recipe="blockwise_2d"),
    dequantizer("dequantize_mxfp4", {}),
]
