"""Kimi Delta Attention (KDA) for vllm-ascend. It needs only PyTorch, torch_npu and CANN.

vLLM finds `hooks.register` unaided. These functions can also be called directly, and then raise
`Unserved` where the plug-in would call the stock function.
"""

from .functions import chunk_kda, fused_recurrent_kda
from .launches import Unserved

__all__ = ["Unserved", "chunk_kda", "fused_recurrent_kda"]
