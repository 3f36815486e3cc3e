"""When to compile, and what to run: instrumented code, frames, inline caches and the policy."""
