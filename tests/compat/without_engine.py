"""What must happen when the target of a row for Transformer Engine's parameters is gone."""

from tests.compat.without import on_megatron, refused
from tests.megatron.models import MLA, engine_spec, installed, make_config, make_model


@on_megatron
def joined_projection(row):
    settings = MLA | {"transformer_impl": "transformer_engine"}
    with installed():
        make_model(engine_spec, make_config(**settings))
        with refused(row):
            make_model(engine_spec, make_config(**settings, mla_down_proj_fusion=True))
