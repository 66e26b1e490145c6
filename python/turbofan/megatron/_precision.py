"""Reads the FP8 and FP4 settings of a config, and refuses those that the linear layers cannot honour."""

from megatron.core.transformer import TransformerConfig

from ..ops._linear.recipes import FP8_FORMATS, FP8_RECIPES, check_delayed, default_format
from ._flags import supported_by
from ._settings import check_choice, refuse, require_settings, setting_of

BACKWARD_PRECISIONS = ("mxfp4", "fp8")

_SUPPORTED_SETTINGS = supported_by("quantized linear")


def check_settings(who: str, config: TransformerConfig, switch: str) -> None:
    """`switch` is the setting, "fp8" or "fp4", that may ask for this layer's precision."""
    require_settings(who, config, _SUPPORTED_SETTINGS | {"fp4" if switch == "fp8" else "fp8": None})
    require_settings(who, config, {"fp8_margin": 0} if switch == "fp4" else {"fp4_recipe_attrs": None})


def fp8_choices(
    who: str, config: TransformerConfig, recipe: str | None, format: str | None
) -> tuple[str, str]:
    """The recipe and the format: as given, else the config's if it asks for FP8, else the defaults."""
    asked = setting_of(config, "fp8")
    if recipe is None and asked:
        recipe = getattr(config.fp8_recipe, "value", config.fp8_recipe)
        if recipe not in FP8_RECIPES:
            refuse(who, "fp8_recipe", recipe, "set fp8_recipe='tensorwise', 'blockwise' or 'delayed'")
    recipe = "tensorwise" if recipe is None else recipe
    if format is None:
        format = asked or default_format(recipe)
    check_choice("recipe", recipe, FP8_RECIPES)
    check_choice("format", format, FP8_FORMATS)

    if recipe != "delayed":
        require_settings(f"{who} with recipe={recipe!r}", config, {"fp8_margin": 0})
        return recipe, format
    check_choice("fp8_amax_compute_algo", config.fp8_amax_compute_algo, ("most_recent", "max"))
    check_delayed(("fp8_amax_history_len", config.fp8_amax_history_len), ("fp8_margin", config.fp8_margin))
    return recipe, format


def mxfp4_choices(
    config: TransformerConfig, backward_precision: str | None, stochastic_rounding: bool | None
) -> tuple[str, bool]:
    """As given, else by `fp4_recipe_attrs` or the fields that Primus adds to a config, else the defaults."""
    attributes = getattr(config, "fp4_recipe_attrs", None) or {}
    if attributes.keys() - {"backward_precision", "stochastic_rounding"}:
        remedy = "it may only have 'backward_precision' and 'stochastic_rounding'"
        refuse("MXFP4", "fp4_recipe_attrs", attributes, remedy)
    if backward_precision is None:
        backward_precision = attributes.get("backward_precision")
    if stochastic_rounding is None:
        stochastic_rounding = attributes.get("stochastic_rounding")
    if backward_precision is None:
        backward_precision = getattr(config, "mxfp4_backward_precision", None) or "mxfp4"
    if stochastic_rounding is None:
        stochastic_rounding = bool(getattr(config, "mxfp4_gradient_stochastic_rounding", False))
    check_choice("backward_precision", backward_precision, BACKWARD_PRECISIONS)
    if stochastic_rounding and backward_precision == "fp8":
        raise ValueError("stochastic_rounding is True; it needs backward_precision='mxfp4'")
    return backward_precision, stochastic_rounding
