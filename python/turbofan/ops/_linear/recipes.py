"""The FP8 recipes that a module takes, which are `fp8_linear`'s and delayed scaling."""

FP8_RECIPES = ("tensorwise", "rowwise", "blockwise", "delayed")
FP8_FORMATS = ("e4m3", "hybrid")


def default_format(recipe: str) -> str:
    """One scale for a whole gradient needs E5M2's range."""
    return "hybrid" if recipe in ("tensorwise", "delayed") else "e4m3"


def scaling_of(recipe: str) -> str:
    """The operators' name for it. To them, delayed scaling is tensorwise with a history."""
    return "tensorwise" if recipe == "delayed" else recipe


def check_delayed(length: tuple[str, int], margin: tuple[str, int]) -> None:
    """Each is the caller's name for it, and its value."""
    if length[1] < 1:
        raise ValueError(f"{length[0]} is {length[1]}; it must be at least 1")
    if not -126 <= margin[1] <= 127:
        raise ValueError(f"{margin[0]} is {margin[1]}; it must be from -126 to 127")
