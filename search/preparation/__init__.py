"""The steps before the first trial: resolve the spec, decode, and validate a resume."""
