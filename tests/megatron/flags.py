"""Runs the launcher's parser and every check of Megatron's on some flags, in this process."""

import io
import os
import sys
from contextlib import redirect_stdout
from unittest import mock

BASE = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 "
    "--normalization RMSNorm --disable-bias-linear --position-embedding-type rope --bf16 "
    "--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --use-cpu-initialization "
    "--micro-batch-size 1 --train-iters 2 --lr 1e-3 --use-distributed-optimizer --eval-interval 1 "
    "--mock-data --tokenizer-type NullTokenizer --vocab-size 127 --padded-vocab-size 128"
)


def launch(flags, ranks=1, connections="1", **options):
    """The run's arguments and its finished config."""
    from megatron.training import argument_utils, arguments, global_vars

    environment = {"WORLD_SIZE": str(ranks), "RANK": "0", "CUDA_DEVICE_MAX_CONNECTIONS": connections}
    with (
        mock.patch.object(sys, "argv", ["script.py", *BASE.split(), *flags.split()]),
        mock.patch.dict(os.environ, environment),
        mock.patch.object(global_vars, "_GLOBAL_ARGS", None),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(major=9)),
        # Reading the help texts from the source is most of the parser's time.
        mock.patch.object(argument_utils.ArgumentGroupFactory, "_get_field_docstrings", return_value={}),
        redirect_stdout(io.StringIO()),
    ):
        args = arguments.parse_and_validate_args(**options)
        run = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
        run.validate()
        run.finalize()
    return args, run
