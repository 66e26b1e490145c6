"""What must happen when a row of the router's is gone. See without.py."""


def fp32_expert_bias(row):
    from turbofan.megatron._router import router_class

    assert router_class() is None


metric_slot = fp32_expert_bias
