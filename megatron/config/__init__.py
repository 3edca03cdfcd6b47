"""A job's configuration: frozen dataclasses, and the flags derived from them. Nothing here imports torch."""

from megatron.config.job import Config
from megatron.config.parser import parse, parse_sections, validate

__all__ = ["Config", "parse", "parse_sections", "validate"]
