"""`optimize`: the entries that it puts on modules, and the tracer that serves inference."""
