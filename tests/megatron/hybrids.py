"""Small HybridModels, and where their parameters are in the GPT that has the same layers in pairs."""

import re

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from tests.megatron.models import SEQUENCE, VOCABULARY, local_name, make_config
from turbofan.megatron import hybrid_spec


def hybrid_config(pattern, settings, dtype=torch.float32):
    layers = len(pattern.partition("/")[0].replace("|", ""))
    return make_config(dtype, **settings | {"num_layers": layers, "moe_layer_freq": 1})


def make_hybrid(naming, pattern, settings, device="cpu", dtype=torch.float32, **options):
    """`naming` is "local" for `hybrid_spec`, "engine" for Megatron's default, or a function of the config."""
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    if naming == "engine":
        settings = settings | {"transformer_impl": "transformer_engine"}
    config = hybrid_config(pattern, settings, dtype)
    make_spec = {"local": hybrid_spec, "engine": lambda _: None}.get(naming, naming)
    torch.manual_seed(0)
    defaults = {"position_embedding_type": "rope", "parallel_output": False, "hybrid_layer_pattern": pattern}
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = HybridModel(
        config, make_spec(config), VOCABULARY, SEQUENCE, pg_collection=groups, **defaults | options
    )
    return model.to(device, dtype)


def name_in_gpt(name):
    name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) // 2), name)
    name = re.sub(r"(?<=mtp_model_layer\.)layers\.\d+\.", "", name)
    return local_name(name.replace("decoder.final_norm.", "decoder.final_layernorm."))
