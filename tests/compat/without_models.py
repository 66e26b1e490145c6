"""What must happen when a row of the other models' is gone. See without.py."""

from tests.compat.without import on_megatron
from tests.megatron.models import engine_spec, installed, make_config, make_model
from turbofan.megatron import TurboNorm


@on_megatron
def still_installs(row):
    with installed():
        assert isinstance(make_model(engine_spec, make_config()).decoder.final_layernorm, TurboNorm)


named_norm = heterogeneous_spec = still_installs
