"""From samples to statistics, in one process: `collector`, `recorder`, then `accumulator`."""
