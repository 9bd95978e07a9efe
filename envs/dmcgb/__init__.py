"""The DMControl Generalization Benchmark: the suite's tasks, and their colour, video and distracting modes."""
