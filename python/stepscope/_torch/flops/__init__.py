"""Works out what a model's pass costs, for C++ to apply to each batch. See docs/flops.md."""
