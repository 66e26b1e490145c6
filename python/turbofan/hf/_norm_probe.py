"""A name in the norms that version 0.1.0 pickled."""

from .._accelerate import norm_probe


class Formula(norm_probe.Formula):
    pass
