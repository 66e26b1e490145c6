"""What must happen when a row of HybridModel's is gone. See without.py."""

from tests.compat.without import refused
from tests.megatron.models import installed, make_config
from turbofan.megatron import hybrid_spec


def hybrid_pattern(row):
    with refused(row):
        hybrid_spec(make_config())


def spec_takers(row):
    with refused(row), installed():
        pass
