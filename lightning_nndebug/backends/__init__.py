"""How to reach the tensors of a model: whole or sharded, scaled or not, and of any kind."""
