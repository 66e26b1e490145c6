"""What must happen when the target of a row for Transformer Engine's parameters is gone."""

from tests.compat.without import on_megatron, refused
from tests.megatron.models import MLA, engine_spec, installed, make_config, make_model


@on_megatron
def joined_projection(row):
    with installed():
        make_model(engine_spec, make_config(**MLA))
        with refused(row):
            make_model(engine_spec, make_config(**MLA, mla_down_proj_fusion=True))
