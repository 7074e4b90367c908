"""Whether the ranks train one model, each on data of its own."""
