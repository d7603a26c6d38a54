"""Running a model on overlapping crops of its input: tiles and streams. docs/tiles.md describes both."""
