"""The provider that tells Megatron's spec builders which modules to use."""

from megatron.core.models.backends import LocalSpecProvider

from ._attention import TurboLocalAttention
from ._norm import TurboNorm


class TurboLocalSpecProvider(LocalSpecProvider):  # type: ignore[misc]
    """Megatron's `LocalSpecProvider` with Turbofan's attention and norms; the linear layers stay stock."""

    def core_attention(self) -> type[TurboLocalAttention]:
        return TurboLocalAttention

    def layer_norm(
        self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False
    ) -> type[TurboNorm]:
        # The module takes its kind from the config: some of Megatron's builders never pass rms_norm.
        return TurboNorm
