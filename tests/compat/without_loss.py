"""What must happen when a row of the loss's is gone. See without.py."""

from tests.compat.without import on_megatron


def fusing_only(losses):
    @on_megatron
    def check(row):
        from tests.megatron.test_loss import ENGINE, compare  # older releases would skip its importers

        compare("cpu", {}, {}, ENGINE, (0, losses))

    return check


batch_invariance = fusing_only(0)
plain_loss = logit_scale = observers = fusing_only(1)
