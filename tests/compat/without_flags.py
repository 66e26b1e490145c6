"""What must happen when the target of a row for the launcher's flags is gone."""

import turbofan.megatron
from tests.compat.without import refused


def argument_checks(row):
    with refused(row):
        turbofan.megatron.install()
