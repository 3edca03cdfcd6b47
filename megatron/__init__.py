"""Shares the `megatron` name with NVIDIA's packages, so that both can be installed together."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
