"""The typed expression graph that tracing produces and every engine consumes."""
