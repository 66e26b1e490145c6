"""Applies the tables of flags to the launcher's arguments and to configs, ahead of Megatron's own checks."""

import copy
import functools
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.utils import log_single_rank

from .._compat import Function
from .._compat import megatron_flags as rows
from .._compat.megatron import CONFIG_CHECKS
from ..ops._linear.recipes import FP8_RECIPES
from ._flags import IDLE, REFUSED, Flag
from ._precision import BACKWARD_PRECISIONS

idle_flags: dict[str, Flag] = {}  # those that this process was given, by name


class RefusedFlags(NotImplementedError):
    """Names all that a run asks for and Turbofan cannot do."""


def switch_off(holder: object) -> list[Flag]:
    """Takes the idle flags out of arguments or a config. Returns those that are met for the first time."""
    met = []
    for row in IDLE:
        given = row.given_in(holder)
        for name in () if row.stays else given:
            setattr(holder, name, copy.copy(row.off[name]))
        if given and row.name not in idle_flags:
            met.append(idle_flags.setdefault(row.name, row))
    return met


def switch_off_and_tell(config: TransformerConfig) -> None:
    """For a config that no arguments led to, whose run may print no table."""
    for row in switch_off(config):
        if config.transformer_impl != "local" or not row.stays:
            message = f"Turbofan: {next(iter(row.off))} has no effect. {row.note}."
            log_single_rank(logging.getLogger(__name__), logging.WARNING, message)


def _refuse_flags(args: Namespace) -> None:
    lines = [
        f"\n  {row.name}: {row.note}. {f'Pass {row.remedy}' if row.remedy else 'Leave it out'}."
        for row in REFUSED
        if row.given_in(args)
    ]
    if lines:
        raise RefusedFlags(f"Turbofan does not support these flags:{''.join(lines)}")


def _refuse_settings(config: TransformerConfig) -> None:
    lines = [
        f"\n  {name}={value!r}: {row.note}. Set {name}={row.off[name]!r}."
        for row in REFUSED
        for name, value in row.given_in(config).items()
    ]
    if lines:
        raise RefusedFlags(f"Turbofan does not support these settings:{''.join(lines)}")


def _checking_flags(validate: Function) -> Function:
    @functools.wraps(validate)
    def wrapper(args: Namespace, *rest: Any, **kwargs: Any) -> Any:
        _refuse_flags(args)
        overlaps_experts = args.overlap_moe_expert_parallel_comm
        switch_off(args)
        # This one alone excuses a CUDA_DEVICE_MAX_CONNECTIONS other than 1, which such a run has set.
        args.overlap_moe_expert_parallel_comm = overlaps_experts
        _describe_mxfp4(args)
        validated = validate(args, *rest, **kwargs)
        switch_off(args)  # again, for the script's defaults too
        _refuse_flags(args)
        return validated

    return wrapper


def _checking_settings(validate: Function) -> Function:
    """A config for the local spec may be for Megatron's modules, so ours refuse it as they are built."""

    @functools.wraps(validate)
    def wrapper(config: TransformerConfig) -> None:
        if config.transformer_impl != "local":
            _refuse_settings(config)
        switch_off_and_tell(config)
        validate(config)

    return wrapper


def _allowing_fp4(has_engine: Function) -> Function:
    """The launcher asks for this release of Transformer Engine for nothing else."""

    @functools.wraps(has_engine)
    def wrapper(version: str, *args: Any, **kwargs: Any) -> Any:
        return version == "2.7.0.dev0" or has_engine(version, *args, **kwargs)

    return wrapper


# ---- Our recipes on the command line

# Their values are plain strings and bools, since the arguments are pickled into checkpoints.
_OUR_FLAGS: dict[str, dict[str, Any]] = {
    "--fp8-dot-product-attention": {"action": "store_true", "help": "Run attention in FP8."},
    "--mxfp4-backward-precision": {
        "choices": BACKWARD_PRECISIONS,
        "help": "The precision of the backward's products under --fp4-recipe mxfp4.",
    },
    "--mxfp4-gradient-stochastic-rounding": {
        "action": "store_true",
        "help": "Round gradients stochastically under --fp4-recipe mxfp4.",
    },
}


def _add_our_flags(parser: ArgumentParser) -> None:
    known = rows.PARSERS_FLAGS.of(parser)
    for flag, ours in (("--fp8-recipe", FP8_RECIPES), ("--fp4-recipe", ("mxfp4",))):
        known[flag].choices = tuple(dict.fromkeys((*known[flag].choices, *ours)))
    group = parser.add_argument_group("Turbofan")
    for flag, options in _OUR_FLAGS.items():
        if flag not in known:  # a script may have its own, as Primus does
            group.add_argument(flag, **options)


def _with_our_flags(parse: Function) -> Function:
    @functools.wraps(parse)
    def wrapper(
        extra_args_provider: Callable[[ArgumentParser], ArgumentParser] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def provider(parser: ArgumentParser) -> ArgumentParser:
            parser = extra_args_provider(parser) if extra_args_provider else parser
            _add_our_flags(parser)
            return parser

        return parse(provider, *args, **kwargs)

    return wrapper


def _describe_mxfp4(args: Namespace) -> None:
    """In a field of Megatron's, which so reaches the config, each copy of it and the saved one."""
    options = {
        "backward_precision": getattr(args, "mxfp4_backward_precision", None),
        "stochastic_rounding": getattr(args, "mxfp4_gradient_stochastic_rounding", None),
    }
    if given := {name: value for name, value in options.items() if value}:
        args.fp4_recipe_attrs = given


def install() -> None:
    rows.PARSE_ARGUMENTS.wrap(_with_our_flags)
    rows.ARGUMENT_CHECKS.wrap(_checking_flags)
    rows.FP4_CHECK.wrap(_allowing_fp4)
    CONFIG_CHECKS.wrap(_checking_settings)
