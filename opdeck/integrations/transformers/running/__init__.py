"""Running any language model on a prompt, for the `opdeck` command and the benchmarks."""
