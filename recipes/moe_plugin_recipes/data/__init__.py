"""Text or Megatron data as training and validation sequences. Importing this imports neither torch nor Megatron."""

from moe_plugin_recipes.data.config import DataConfig
from moe_plugin_recipes.data.corpus import Corpus, open_corpus

__all__ = ["Corpus", "DataConfig", "open_corpus"]
