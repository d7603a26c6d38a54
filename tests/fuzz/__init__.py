"""A seeded fuzzer. A case is a number: it grows a model, damages it, and must end in the right result or our error."""
