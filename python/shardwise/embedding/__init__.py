"""Models that turn a text into a vector, or a query and a document into a score."""

from shardwise.embedding.recipe import Recipe, read_recipe, refuse_nested_model
from shardwise.embedding.tasks import Embedder, Reranker, make_task

__all__ = ["Embedder", "Recipe", "Reranker", "make_task", "read_recipe", "refuse_nested_model"]
