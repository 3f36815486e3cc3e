"""The run-time support that is itself generated code: the driver that launches kernels, and its thread pool."""
